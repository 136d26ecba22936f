//! The trait behind `#[workflow]`.

use crate::round_trip::Codec;
use crate::round_trip::private::{Shapes, StoredShape};
use crate::{Ctx, Failure};

/// A call in a workflow's body, as it is written.
#[derive(Debug)]
pub struct CallSite {
    /// The module or the type before the function's name, if there is one.
    pub qualifier: Option<&'static str>,
    /// The function's name or, for an inline step, `let` and the step's name.
    pub function: &'static str,
}

/// A workflow, as a type. [`#[workflow]`](macro@crate::workflow) declares one beside the function, under
/// the function's name. It is not meant to be implemented by hand.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a workflow",
    note = "name an `async fn` that is annotated with `#[workflow]`"
)]
pub trait Workflow: 'static {
    /// The name under which its runs are stored.
    const NAME: &'static str;

    /// What it returns when it succeeds.
    type Output;

    /// Its parameters, as one struct.
    #[doc(hidden)]
    type Input: Send;

    #[doc(hidden)]
    const INPUT: Codec<Self::Input>;

    #[doc(hidden)]
    const OUTPUT: Codec<Self::Output>;

    /// The names of its inline steps.
    #[doc(hidden)]
    const INLINE_STEPS: &'static [&'static str];

    #[doc(hidden)]
    const RETIRED: &'static [&'static str];

    #[doc(hidden)]
    const IS_STRICT: bool;

    #[doc(hidden)]
    const KEEPS_HISTORY: bool;

    /// Whether it has only been declared, and so cannot be run.
    #[doc(hidden)]
    const IS_DECLARATION: bool;

    /// The module that it is written in.
    #[doc(hidden)]
    const MODULE: &'static str;

    /// The calls in its body that may be of steps.
    #[doc(hidden)]
    const CALLS: &'static [CallSite];

    /// The stored shapes of its input and its output.
    #[doc(hidden)]
    fn describe(shapes: &mut Shapes) -> [StoredShape; 2];

    #[doc(hidden)]
    fn run(cx: &mut Ctx<'_>, input: Self::Input) -> impl Future<Output = Result<Self::Output, Failure>> + Send;
}

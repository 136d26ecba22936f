//! Tying a workflow's implementation to its declaration.

use crate::Workflow;

/// A declared workflow. `NAMES` is a hash of its parameters' names, `P` is a tuple of their types, and `O` is its output.
#[diagnostic::on_unimplemented(
    message = "this function does not match the declaration `{Self}`",
    label = "this must be a `#[workflow(declare)]` with the same parameters and result",
    note = "give the function the declaration's parameters, with the same names and types and in the same order, and its result's type"
)]
pub trait Declares<const NAMES: u64, P, O>: Workflow {
    fn input(parameters: P) -> Self::Input;
    fn parameters(input: Self::Input) -> P;
}

/// Converts between a declaration's input and its parameters. The implementation passes this around in place of the bound, so a
/// mismatch gets only one error.
pub struct Conversions<I, P> {
    pub input: fn(P) -> I,
    pub parameters: fn(I) -> P,
}

pub const fn implements<D: Declares<NAMES, P, O>, const NAMES: u64, P, O>() -> Conversions<D::Input, P> {
    Conversions { input: D::input, parameters: D::parameters }
}

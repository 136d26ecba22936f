//! Generates the call of a step, for functions and inline steps alike.
//!
//! The call of a tx step expands to roughly this:
//!
//! ```text
//! let mut step = call(cx, StepCall { spec, fingerprint, .. });
//! while let Some(mut execution) = step.next_execution().await {
//!     if let Some((mut tx, mut committer)) = execution.begin().await {
//!         committer.runner().run(debit::body(&mut tx, cents)).await;
//!         committer.finish(tx).await;
//!     }
//! } // Dropping `execution` sends its report to the supervisor.
//! step.outcome().await
//! ```
//!
//! The loop is generated because the library cannot take the body as a closure: no closure can borrow both a
//! transaction and its arguments, run again, and stay `Send`.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Ident, LitStr, Path};

use super::Kind;
use super::policy::Policy;
use super::supplies::Supplies;
use crate::function::{local, private, value_of_error};

pub(super) struct Call<'a> {
    pub library: &'a Path,
    pub name: &'a LitStr,
    pub policy: &'a Policy,
    /// An expression of type `&mut Ctx`.
    pub cx: TokenStream,
    pub value_type: TokenStream,
    /// An expression of type `Option<i64>`.
    pub fingerprint: TokenStream,
    pub supplies: &'a Supplies,
    /// The arguments that are kept as the library's `Owned`, from which `body` takes them.
    pub owned: Vec<Ident>,
    /// Statements that `body` needs before it.
    pub prelude: TokenStream,
    /// The body's future, made from the arguments that `supplies` gave.
    pub body: TokenStream,
    /// Where an error about the body points.
    pub place: Span,
    /// Whether the step is generic, so that its body may be `Send` for only some callers. `Send` is then checked on the
    /// calling workflow instead.
    pub is_generic: bool,
}

impl Call<'_> {
    /// An expression of type `Result<T, Failure>`, which awaits.
    pub fn expand(self) -> TokenStream {
        let Self {
            library,
            name,
            policy,
            cx,
            value_type,
            fingerprint,
            supplies,
            owned,
            prelude,
            body,
            place,
            is_generic,
        } = self;
        let [step, execution, tx, committer, runner] = ["step", "execution", "tx", "committer", "runner"].map(local);
        let [about, has_retries] = ["about", "has_retries"].map(local);
        let at_body = private(library, place);
        let retry_if =
            policy.retry_if.as_ref().map_or_else(|| quote_spanned!(place=> #at_body::always), |f| quote!(#f));
        let adapter = Ident::new(if is_generic { "generic_step" } else { "step_body" }, place);
        let (body, value_of) =
            (supplies.check_trait_objects(library, body), value_of_error(library, Span::call_site()));
        let body = quote_spanned!(place=> #at_body::#adapter(#body, #retry_if, #value_of));
        let body = if policy.polls() { quote_spanned!(place=> #at_body::look(#body)) } else { body };

        let run = supplies.around(&runner, quote!(#prelude #runner.run(#body).await;));
        let run = match policy.kind {
            Kind::Plain => quote!(let #runner = #execution.runner(); #run),
            Kind::Tx => quote! {
                if let ::core::option::Option::Some((mut #tx, mut #committer)) = #execution.begin().await {
                    { let #runner = #committer.runner(); #run }
                    #committer.finish(#tx).await;
                };
            },
        };
        let (at_value, spec) = (private(library, value_type.span()), policy.spec(library, name));
        let (limit_key, call) = (policy.limit_key(library), Ident::new(policy.caller(), Span::call_site()));
        let computed = policy.computed(library, &cx, &supplies.states);
        let note_retries = (!owned.is_empty()).then(|| quote!(let #has_retries = #step.has_retries();));
        quote! {{
            let #about = #library::__private::StepCall {
                spec: #spec,
                fingerprint: #fingerprint,
                limit_key: #limit_key,
                computed: #computed,
                can_repeat: true,
            };
            #(
                let mut #owned = #library::__private::owned(#owned);
                let #about = #library::__private::StepCall { can_repeat: #about.can_repeat && #owned.can_repeat(), ..#about };
            )*
            let mut #step = #at_value::#call::<#value_type>(#cx, #about);
            #note_retries
            while let ::core::option::Option::Some(mut #execution) = #step.next_execution().await {
                #run
            }
            #step.outcome().await
        }}
    }
}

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
        let Self { library, policy, cx, value_type, supplies, owned, prelude, .. } = &self;
        let [step, execution, tx, committer, runner] = ["step", "execution", "tx", "committer", "runner"].map(local);
        let ([about, has_retries], body) = (["about", "has_retries"].map(local), self.converted_body());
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
        let (at_value, call, step_call) =
            (private(library, value_type.span()), policy.caller("call"), self.step_call());
        let note_retries = (!owned.is_empty()).then(|| quote!(let #has_retries = #step.has_retries();));
        quote! {{
            let #about = #step_call;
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

    /// The same for a batched step, whose one `argument` the body gets in a slice of the same name. It needs no loop: the body borrows
    /// nothing from the workflow, so the library can take it as a closure.
    pub fn expand_batched(self, argument: &Ident) -> TokenStream {
        let Self { library, policy, cx, value_type, supplies, .. } = &self;
        let ([about, attempts, tx, runner], body) =
            (["about", "attempts", "tx", "runner"].map(local), self.converted_body());
        let run = supplies.around(&runner, quote!(return #body.await;));
        let run = match policy.kind {
            Kind::Plain => run,
            Kind::Tx => quote!(if let ::core::option::Option::Some(mut #tx) = #tx { #run }),
        };
        let (at_value, call, step_call) =
            (private(library, value_type.span()), policy.caller("call_batched"), self.step_call());
        let takes_context = supplies.takes_context;
        quote! {{
            let #about = #step_call;
            #[allow(unreachable_code, unused_mut, unused_variables)]
            let #about = #at_value::#call::<#value_type, _>(#cx, #about, #takes_context, #argument, |#attempts, #tx, #argument| {
                ::std::boxed::Box::pin(async move {
                    let mut #runner = #library::__private::BatchSupplier::new(#attempts);
                    #run
                    ::core::result::Result::Err(#runner.missing())
                })
            });
            #about.await
        }}
    }

    /// The body's future, with its result converted to what the library takes.
    fn converted_body(&self) -> TokenStream {
        let Self { library, policy, supplies, body, place, is_generic, .. } = self;
        let (place, at_body) = (*place, private(library, *place));
        let retry_if =
            policy.retry_if.as_ref().map_or_else(|| quote_spanned!(place=> #at_body::always), |f| quote!(#f));
        let adapter = Ident::new(if *is_generic { "generic_step" } else { "step_body" }, place);
        let (body, value_of) =
            (supplies.check_trait_objects(library, body.clone()), value_of_error(library, Span::call_site()));
        let body = quote_spanned!(place=> #at_body::#adapter(#body, #retry_if, #value_of));
        if policy.polls() { quote_spanned!(place=> #at_body::look(#body)) } else { body }
    }

    /// An expression of type `StepCall`.
    fn step_call(&self) -> TokenStream {
        let Self { library, name, policy, cx, fingerprint, supplies, .. } = self;
        let (spec, limit_key) = (policy.spec(library, name), policy.limit_key(library));
        let computed = policy.computed(library, cx, &supplies.states);
        quote! {
            #library::__private::StepCall {
                spec: #spec,
                fingerprint: #fingerprint,
                limit_key: #limit_key,
                computed: #computed,
                can_repeat: true,
            }
        }
    }
}

//! Generates the call of a step, for functions and inline steps alike.
//!
//! The call of a tx step expands to roughly this:
//!
//! ```text
//! let mut step = call(cx, spec, fingerprint, limit_key);
//! while let Some(mut execution) = step.next_execution().await {
//!     if let Some((mut tx, mut committer)) = execution.begin().await {
//!         committer.run(debit::body(&mut tx, cents)).await;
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
use syn::{Ident, LitStr, Path, Type};

use super::Kind;
use super::policy::Policy;
use crate::function::{local, private, reference};
use crate::mistakes::Mistakes;

/// The values that the engine supplies to a body.
#[derive(Default)]
pub(super) struct Supplies {
    states: Vec<(Ident, Type)>,
    attempt: bool,
}

impl Supplies {
    /// The argument for a `#[state]` parameter of this type.
    pub fn state(&mut self, ty: &Type, mistakes: &mut Mistakes) -> TokenStream {
        let Some(shared) = reference(ty).filter(|reference| reference.mutability.is_none()) else {
            mistakes.add(ty, "all steps share one `#[state]` value, so take it as `&T`");
            return quote!(::core::unreachable!());
        };
        let state = local(&format!("state{}", self.states.len()));
        self.states.push((state.clone(), (*shared.elem).clone()));
        quote!(&*#state)
    }

    /// The argument for an `#[attempt]` parameter.
    pub fn attempt(&mut self, span: Span) -> TokenStream {
        self.attempt = true;
        let attempt = Ident::new("attempt", Span::mixed_site().located_at(span));
        quote_spanned!(span=> &#attempt)
    }

    /// The argument for the transaction parameter. It coerces to `&mut PgConnection` too.
    pub fn transaction(span: Span) -> TokenStream {
        let tx = Ident::new("tx", Span::mixed_site().located_at(span));
        quote_spanned!(span=> &mut #tx)
    }
}

pub(super) struct Call<'a> {
    pub library: &'a Path,
    pub name: &'a LitStr,
    pub policy: &'a Policy,
    /// An expression of type `&mut Ctx`.
    pub cx: TokenStream,
    pub value_type: TokenStream,
    /// An expression of type `Option<i64>`.
    pub fingerprint: TokenStream,
    pub supplies: Supplies,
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
        let Self { library, name, policy, cx, value_type, fingerprint, supplies, prelude, body, place, is_generic } =
            self;
        let [step, execution, tx, committer, attempt] = ["step", "execution", "tx", "committer", "attempt"].map(local);
        let at_body = private(library, place);
        let retry_if =
            policy.retry_if.as_ref().map_or_else(|| quote_spanned!(place=> #at_body::always), |f| quote!(#f));
        let adapter = Ident::new(if is_generic { "generic_step" } else { "step_body" }, place);
        let body = quote_spanned!(place=> #at_body::#adapter(#body, #retry_if));
        let body = if policy.polls() { quote_spanned!(place=> #at_body::look(#body)) } else { body };

        let mut run = match policy.kind {
            Kind::Plain => quote!(#prelude #execution.run(#body).await;),
            Kind::Tx => quote! {
                if let ::core::option::Option::Some((mut #tx, mut #committer)) = #execution.begin().await {
                    {
                        #prelude
                        #committer.run(#body).await;
                    }
                    #committer.finish(#tx).await;
                };
            },
        };
        for (state, ty) in supplies.states.iter().rev() {
            run = quote!(if let ::core::option::Option::Some(#state) = #execution.state::<#ty>() { #run });
        }
        let get_attempt = supplies.attempt.then(|| quote!(let #attempt = #execution.attempt();));
        let each_execution = if policy.repeats() { quote!(while) } else { quote!(if) };
        let (private, spec) = (private(library, value_type.span()), policy.spec(library, name));
        let (limit_key, call) = (policy.limit_key(library), Ident::new(policy.caller(), Span::call_site()));
        quote! {{
            let mut #step = #private::#call::<#value_type>(#cx, #spec, #fingerprint, #limit_key);
            #each_execution let ::core::option::Option::Some(mut #execution) = #step.next_execution().await {
                #get_attempt
                #run
            }
            #step.outcome().await
        }}
    }
}

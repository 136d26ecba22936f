//! A step function's parameters: those that its caller passes, and those that the engine supplies.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Ident, ItemFn, PatType, Path, Type, parse_quote_spanned};

use super::Kind;
use super::policy::Policy;
use super::supplies::{Supplies, behind_shared_reference};
use crate::function::{self, local, mentions, name_of, reference, take_attribute};
use crate::mistakes::Mistakes;

/// A parameter that the step's caller passes.
pub(super) struct Passed {
    pub name: Ident,
    pub ty: Type,
    checked: bool,
}

#[derive(Default)]
pub(super) struct Parameters {
    pub passed: Vec<Passed>,
    pub supplies: Supplies,
    /// The owned arguments, if the annotation does not itself repeat the body.
    pub owned: Vec<Ident>,
    has_transaction: bool,
    /// What the body is called with.
    pub arguments: Vec<TokenStream>,
}

impl Parameters {
    /// Reads the function's parameters, and removes their attributes, such as `#[state]`.
    pub fn read(function: &mut ItemFn, library: &Path, policy: &Policy, mistakes: &mut Mistakes) -> Self {
        let mut parameters = Self::default();
        if let Some(receiver) = function.sig.receiver() {
            let (span, written) = (receiver.span(), receiver.to_token_stream().to_string());
            if !written.contains('&') || mentions(receiver, "mut") || written.contains(':') {
                mistakes.add(receiver, "all steps share the engine's one value of this type, so take it as `&self`");
            }
            let (name, ty) = (Ident::new("self", span), parse_quote_spanned!(span=> &Self));
            parameters.arguments.push(parameters.supplies.state(Some(&name), &ty, mistakes));
        }
        for parameter in function::parameters(function) {
            let argument = parameters.argument(parameter, library, policy, mistakes);
            parameters.arguments.push(argument);
        }
        if policy.is_batched() {
            parameters.take_batch(&function.sig.ident, mistakes);
        }
        if policy.kind == Kind::Tx && !parameters.has_transaction {
            mistakes.add(
                &function.sig.ident,
                "a tx step needs a parameter for its transaction: add `tx: &mut sqlx::PgTransaction<'_>`",
            );
        }
        parameters
    }

    /// Makes a batched step's caller pass one element of the slice that its body takes.
    fn take_batch(&mut self, step: &Ident, mistakes: &mut Mistakes) {
        const MESSAGE: &str = "a step with `batch` takes its calls as one slice of an owned type, as in `credits: &[Credit]`, and \
                               no other argument: put what a call needs in that type";
        let mut slices = 0;
        for Passed { ty, .. } in &mut self.passed {
            match behind_shared_reference(ty) {
                Some(Type::Slice(slice)) if slices == 0 && reference(&slice.elem).is_none() => {
                    *ty = (*slice.elem).clone()
                }
                _ => return mistakes.add(ty, MESSAGE),
            }
            slices += 1;
        }
        if slices == 0 {
            mistakes.add(step, MESSAGE);
        }
    }

    fn argument(
        &mut self,
        parameter: &mut PatType,
        library: &Path,
        policy: &Policy,
        mistakes: &mut Mistakes,
    ) -> TokenStream {
        let [state, context, attempt, unchecked] =
            ["state", "context", "attempt", "unchecked"].map(|m| take_attribute(&mut parameter.attrs, m));
        let ty = &*parameter.ty;
        if state.is_some() {
            return self.supplies.state(name_of(&parameter.pat), ty, mistakes);
        }
        if context.is_some() {
            return self.supplies.context(ty, mistakes);
        }
        if attempt.is_some() {
            if behind_shared_reference(ty).is_none_or(|inside| matches!(inside, Type::Slice(_)) != policy.is_batched())
            {
                let expected = if policy.is_batched() {
                    "`&[durable::Attempt]` in a step with `batch`"
                } else {
                    "`&durable::Attempt`"
                };
                mistakes.add(ty, format!("an `#[attempt]` parameter has the type {expected}"));
            }
            return self.supplies.attempt(ty.span());
        }
        if reference(ty).is_some_and(|reference| reference.mutability.is_some()) {
            let is_database = ["Transaction", "PgTransaction", "PgConnection"].iter().any(|name| mentions(ty, name));
            if mentions(ty, "Ctx") {
                mistakes.add(ty, "a step takes no context, since it cannot call other steps: remove this parameter or, to call steps from here, the annotation");
                return TokenStream::new();
            } else if policy.kind == Kind::Tx && !std::mem::replace(&mut self.has_transaction, true) {
                return Supplies::transaction(ty.span());
            } else if policy.kind == Kind::Plain && is_database {
                mistakes.add(ty, "only a `#[tx_step]` is given a transaction: change the annotation");
                return TokenStream::new();
            }
            mistakes.add(ty, "a step cannot take `&mut`: a replay skips the step, so its changes would be lost. Return the new value");
        }

        // A name with a leading underscore says that the parameter is unused. The generated function does use it, and
        // so gives it another name.
        let name = name_of(&parameter.pat).filter(|name| !name.to_string().starts_with('_')).cloned();
        let name = name.unwrap_or_else(|| local(&format!("argument{}", self.arguments.len())));
        self.passed.push(Passed { name: name.clone(), ty: ty.clone(), checked: unchecked.is_none() });
        if reference(ty).is_some() {
            name.into_token_stream()
        } else if policy.repeats() {
            let private = function::private(library, ty.span());
            quote_spanned!(ty.span()=> #private::for_each_attempt::<_>(&#name))
        } else {
            self.owned.push(name.clone());
            let has_retries = local("has_retries");
            quote!(#name.pass(#has_retries))
        }
    }
}

/// An expression of type `Option<i64>`.
pub(super) fn fingerprint(library: &Path, passed: &[Passed]) -> TokenStream {
    let checked: Vec<&Ident> = passed.iter().filter(|passed| passed.checked).map(|passed| &passed.name).collect();
    if checked.is_empty() {
        return quote!(::core::option::Option::None);
    }
    let fingerprint = local("fingerprint");
    quote! {{
        #[allow(unused_imports)]
        use #library::__private::Unserialisable as _;
        let mut #fingerprint = #library::__private::round_trip::Fingerprint::new();
        #(#library::__private::Argument(&#checked).add_to(&mut #fingerprint);)*
        ::core::option::Option::Some(#fingerprint.finish())
    }}
}

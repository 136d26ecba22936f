//! The values that the engine supplies to a step's body.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Ident, Path, Type};

use crate::function::{inside, local, mentions, private, reference};
use crate::mistakes::Mistakes;

pub(super) struct State {
    /// The parameter's name, by which a computed option can use it.
    pub name: Option<Ident>,
    pub ty: Type,
}

/// Each method that takes a parameter returns the argument for it.
#[derive(Default)]
pub(super) struct Supplies {
    pub states: Vec<State>,
    /// Each variable that an argument uses, and the call on the body's runner that gives an `Option` of its value.
    lookups: Vec<(Ident, TokenStream)>,
    attempt: bool,
    pub takes_context: bool,
}

impl Supplies {
    /// Takes a `#[state]` parameter.
    pub fn state(&mut self, name: Option<&Ident>, ty: &Type, mistakes: &mut Mistakes) -> TokenStream {
        let Some(ty) = behind_shared_reference(ty) else {
            mistakes.add(ty, "all steps share one `#[state]` value, so take it as `&T`");
            return quote!(::core::unreachable!());
        };
        self.states.push(State { name: name.cloned(), ty: ty.clone() });
        let state = self.look_up(quote_spanned!(ty.span()=> state::<#ty>()));
        quote!(#state)
    }

    /// Takes a `#[context]` parameter.
    pub fn context(&mut self, ty: &Type, mistakes: &mut Mistakes) -> TokenStream {
        self.takes_context = true;
        match (behind_shared_reference(ty), inside("Option", ty).and_then(behind_shared_reference)) {
            (Some(ty), _) => {
                let context = self.look_up(quote_spanned!(ty.span()=> context::<#ty>()));
                quote!(&#context)
            }
            (_, Some(ty)) => {
                let context = self.look_up(quote_spanned!(ty.span()=> optional_context::<#ty>()));
                quote!(#context.as_ref())
            }
            (None, None) => {
                mistakes.add(ty, "take a `#[context]` as `&T` or, if a run may have none, as `Option<&T>`");
                quote!(::core::unreachable!())
            }
        }
    }

    /// Takes an `#[attempt]` parameter.
    pub fn attempt(&mut self, span: Span) -> TokenStream {
        self.attempt = true;
        let attempt = Ident::new("attempt", Span::mixed_site().located_at(span));
        quote_spanned!(span=> &#attempt)
    }

    /// Takes the transaction parameter. Its argument coerces to `&mut PgConnection` too.
    pub fn transaction(span: Span) -> TokenStream {
        let tx = Ident::new("tx", Span::mixed_site().located_at(span));
        quote_spanned!(span=> &mut #tx)
    }

    fn look_up(&mut self, call: TokenStream) -> Ident {
        let variable = local(&format!("supplied{}", self.lookups.len()));
        self.lookups.push((variable.clone(), call));
        variable
    }

    /// Statements that get the values from `runner` and, if it has them all, do `run`.
    pub fn around(&self, runner: &Ident, run: TokenStream) -> TokenStream {
        let run = self.lookups.iter().rfold(
            run,
            |run, (variable, call)| quote!(if let ::core::option::Option::Some(#variable) = #runner.#call { #run }),
        );
        let attempt = self.attempt.then(|| local("attempt")).into_iter();
        quote!(#(let #attempt = #runner.attempt();)* #run)
    }

    /// The body's future, passed through a check of each state that is a trait object.
    pub fn check_trait_objects(&self, library: &Path, body: TokenStream) -> TokenStream {
        let is_trait_object = |ty: &&Type| mentions(ty, "dyn") && !matches!(ty, Type::Path(_));
        self.states.iter().map(|state| &state.ty).filter(is_trait_object).fold(body, |body, ty| {
            let private = private(library, ty.span());
            quote_spanned!(ty.span()=> #private::if_shared(#private::trait_object::<#ty>().verdict(), #body))
        })
    }

    /// An expression of type `StepSite`. It leaves out the states whose type a static cannot name.
    pub fn site(
        &self,
        library: &Path,
        function: &str,
        is_method: bool,
        is_nameable: impl Fn(&Type) -> bool,
    ) -> TokenStream {
        let (states, types) = (local("states"), self.states.iter().map(|state| &state.ty).filter(|ty| is_nameable(ty)));
        quote! {
            #library::__private::StepSite {
                function: #function,
                module: ::core::module_path!(),
                path: {
                    enum __Here {}
                    ::core::any::type_name::<__Here>
                },
                is_method: #is_method,
                missing_state: |#[allow(unused_variables)] #states| ::core::option::Option::None #(.or(#states.lacks::<#types>()))*,
            }
        }
    }
}

pub(super) fn behind_shared_reference(ty: &Type) -> Option<&Type> {
    let mut inside = &*reference(ty).filter(|reference| reference.mutability.is_none())?.elem;
    while let Type::Paren(paren) = inside {
        inside = &paren.elem;
    }
    Some(inside)
}

//! Generates a workflow's enum, with its `Workflow` impl and its associated functions.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Ident, ItemFn, LitStr, Path, parse_quote};

use super::input::Input;
use crate::function::{local, private, value_of_error};

/// Which parts of a workflow an annotated function gives.
pub(super) enum Role {
    /// Its name, its input and its body.
    Whole,
    /// Only its name and its input.
    Declaration,
    /// Only the body of this declared workflow.
    Implementation(Path),
}

pub(super) struct Workflow<'a> {
    pub function: &'a ItemFn,
    pub library: &'a Path,
    pub role: Role,
    pub name: LitStr,
    pub step_names: Vec<LitStr>,
    /// An expression of type `&[CallSite]`.
    pub calls: TokenStream,
    pub retired: Vec<LitStr>,
    pub is_strict: bool,
    pub keeps_history: bool,
    pub input: Input,
    pub value_type: TokenStream,
}

/// What depends on where the name and the input come from.
struct Signature {
    /// Items that the rest needs.
    items: TokenStream,
    /// The items of the `Workflow` impl that say what is stored.
    stored: TokenStream,
    /// The input, made from variables that are named as the parameters are.
    construction: TokenStream,
    /// The reverse, a statement that makes those variables from the variable `input`.
    destructuring: TokenStream,
}

impl Workflow<'_> {
    /// If there was a mistake, `is_sound` is false and the expansion does not call the function, so that the call adds
    /// no error of its own.
    pub fn expand(&self, is_sound: bool) -> TokenStream {
        let Self {
            function,
            library,
            role,
            name,
            step_names,
            calls,
            retired,
            is_strict,
            keeps_history,
            input,
            value_type,
        } = self;
        let (vis, ident, fields) = (&function.vis, &function.sig.ident, input.fields());
        let [cx, value] = ["cx", "input"].map(local);
        let (at_output, is_declaration) =
            (private(library, function.sig.output.span()), matches!(role, Role::Declaration));
        let Signature { items, stored, construction, destructuring } = match role {
            Role::Implementation(declared) => self.declared_signature(declared),
            Role::Whole | Role::Declaration => self.own_signature(),
        };
        let call = if is_sound && !is_declaration {
            // A parameter may have the function's own name.
            let place = Span::mixed_site().located_at(ident.span());
            let (callee, value_of) = (Ident::new("callee", place), value_of_error(library, place));
            let (returned, private) = (Ident::new("returned", place), private(library, place));
            let call = quote_spanned! {place=>
                let #returned = #private::into_result(#callee(#cx, #(#fields),*).await);
                #private::into_failure(#returned, #value_of)
            };
            quote!(let #callee = #ident; #destructuring #call)
        } else {
            quote!(::core::unreachable!())
        };
        let run = quote_spanned! {ident.span()=>
            async fn run(
                #cx: &mut #library::Ctx<'_>,
                #value: Self::Input,
            ) -> ::core::result::Result<Self::Output, #library::Failure> {
                #call
            }
        };
        let declares = is_declaration.then(|| self.declares(&construction, &destructuring));
        let functions = self.functions(&construction);
        let about = match role {
            Role::Implementation(_) => "A declared workflow's implementation, which is what to register.".to_owned(),
            Role::Declaration => {
                format!("The declaration of the workflow `{}`, which starts and finds its runs.", name.value())
            }
            Role::Whole => {
                format!("The workflow `{}`: what to register, and what starts and finds its runs.", name.value())
            }
        };
        let docs = function.attrs.iter().filter(|attribute| is_declaration && attribute.path().is_ident("doc"));
        quote! {
            #(#docs)*
            #[doc = ""]
            #[doc = #about]
            #[allow(non_camel_case_types, missing_copy_implementations)]
            #[derive(Debug)]
            #vis enum #ident {}

            const _: () = {
                #items
                #declares

                #[allow(deprecated, unused_qualifications, unused_variables)]
                impl #library::Workflow for #ident {
                    #stored
                    type Output = #value_type;
                    const OUTPUT: #library::__private::Codec<Self::Output> = #at_output::codec::<#value_type>();
                    const INLINE_STEPS: &'static [&'static str] = &[#(#step_names),*];
                    const RETIRED: &'static [&'static str] = &[#(#retired),*];
                    const IS_STRICT: bool = #is_strict;
                    const KEEPS_HISTORY: bool = #keeps_history;
                    const IS_DECLARATION: bool = #is_declaration;
                    const MODULE: &'static str = ::core::module_path!();
                    const CALLS: &'static [#library::__private::CallSite] = #calls;
                    #run
                }

                #functions
            };
        }
    }

    fn own_signature(&self) -> Signature {
        let Self { library, name, input, .. } = self;
        let ([shapes, value], round_trip) = (["shapes", "input"].map(local), quote!(#library::__private::round_trip));
        let (input_shape, construction) = (input.describe(library, &shapes), input.construct());
        let stored = quote! {
            const NAME: &'static str = #name;
            type Input = __DurableInput;
            const INPUT: #library::__private::Codec<Self::Input> = __DURABLE_INPUT;

            fn describe(#shapes: &mut #round_trip::Shapes) -> [#round_trip::StoredShape; 2] {
                [#input_shape, #round_trip::described::<Self::Output>().shape(#shapes)]
            }
        };
        Signature {
            items: input.declare(library),
            stored,
            destructuring: quote!(let #construction = #value;),
            construction,
        }
    }

    fn declared_signature(&self, declared: &Path) -> Signature {
        let Self { library, input, value_type, .. } = self;
        let ([shapes, value], round_trip) = (["shapes", "input"].map(local), quote!(#library::__private::round_trip));
        let (fields, types, names) = (input.fields(), input.types(), input.hash_of_names());
        let (private, workflow) = (private(library, declared.span()), quote!(<#declared as #library::Workflow>));
        let items = quote! {
            const __DURABLE_DECLARED: #private::Conversions<#workflow::Input, (#(#types,)*)> =
                #private::implements::<#declared, #names, (#(#types,)*), #value_type>();
        };
        let stored = quote! {
            const NAME: &'static str = #workflow::NAME;
            type Input = #workflow::Input;
            const INPUT: #private::Codec<Self::Input> = #workflow::INPUT;

            fn describe(#shapes: &mut #round_trip::Shapes) -> [#round_trip::StoredShape; 2] {
                #workflow::describe(#shapes)
            }
        };
        let construction = quote!((__DURABLE_DECLARED.input)((#(#fields,)*)));
        Signature {
            items,
            stored,
            construction,
            destructuring: quote!(let (#(#fields,)*) = (__DURABLE_DECLARED.parameters)(#value);),
        }
    }

    /// The impl that an implementation is checked against. The declaration's signature is also named once as it was written, so that
    /// what it imports counts as used.
    fn declares(&self, construction: &TokenStream, destructuring: &TokenStream) -> TokenStream {
        let Self { function, library, input, value_type, .. } = self;
        let (ident, value) = (&function.sig.ident, local("input"));
        let (fields, types, names) = (input.fields(), input.types(), input.hash_of_names());
        let mut written = function.sig.clone();
        written.ident = parse_quote!(__written);
        quote! {
            #[allow(unused, clippy::all, clippy::pedantic)]
            #written { ::core::unreachable!() }

            #[allow(clippy::unused_unit)]
            impl #library::__private::Declares<#names, (#(#types,)*), #value_type> for #ident {
                fn input((#(#fields,)*): (#(#types,)*)) -> Self::Input {
                    #construction
                }

                fn parameters(#value: Self::Input) -> (#(#types,)*) {
                    #destructuring
                    (#(#fields,)*)
                }
            }
        }
    }

    fn functions(&self, construction: &TokenStream) -> TokenStream {
        let Self { function, library, input, .. } = self;
        let (vis, ident, parameters) = (&function.vis, &function.sig.ident, input.parameters());
        let [cx, engine, id, schedule] = ["cx", "engine", "id", "schedule_name"].map(local);
        let target = quote!(#engine: &#library::Engine, #id: impl ::core::convert::Into<#library::WorkflowId>);
        quote! {
            #[allow(dead_code, clippy::too_many_arguments)]
            impl #ident {
                /// Starts a run with this id when awaited, or as part of a transaction with `in_tx`.
                /// The same id and input give the run that exists.
                #vis fn start(#target, #parameters) -> #library::Start<Self> {
                    #library::__private::start(#engine, #id.into(), #construction)
                }

                /// Continues the run with this id now: on this engine, if nobody holds the run and a slot is
                /// free. A stalled run is tried again, and a held or finished one is left as it is.
                ///
                /// # Errors
                ///
                /// If this workflow has no such run, or the database fails.
                #vis async fn resume(#target) -> ::core::result::Result<#library::Handle<Self>, #library::Error> {
                    #library::__private::resume(#engine, #id.into()).await
                }

                /// A schedule of this name for runs with this input. Give it a timing, and declare it.
                #vis fn schedule(#schedule: impl ::core::convert::Into<::std::string::String>, #parameters) -> #library::Schedule {
                    #library::__private::schedule::<Self>(#schedule.into(), #construction)
                }

                /// Starts a run as a child of the calling workflow when awaited, and gives its result.
                #vis fn child<'a, 'run>(#cx: &'a mut #library::Ctx<'run>, #parameters) -> #library::StartChild<'a, 'run, Self> {
                    #library::__private::child(#cx, #construction)
                }

                /// Starts the calling run over with this input and no history, keeping its id and its unread
                /// signals. It never returns: write `return name::continue_as_new(cx, ..).await`.
                #vis async fn continue_as_new<Never>(#cx: &mut #library::Ctx<'_>, #parameters) -> Never {
                    #library::__private::continue_as_new::<Self, Never>(#cx, #construction).await
                }

                /// A handle on the run with this id. The database is not asked whether there is one.
                #vis fn handle(#target) -> #library::Handle<Self> {
                    #library::__private::handle(#engine, #id.into())
                }
            }
        }
    }
}

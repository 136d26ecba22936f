//! A step that is a function.
//!
//! A generated function takes over its name, and has the context as its first parameter. The function as written becomes `name::body`
//! or, if it is a method, `name_body`.

use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::visit_mut::{self, VisitMut};
use syn::{Attribute, GenericArgument, GenericParam, Ident, ItemFn, LitStr, Path, ReturnType, Type, parse_quote};

use super::Kind;
use super::expand::Call;
use super::parameters::{Parameters, Passed, fingerprint};
use super::policy::Policy;
use crate::enclosure::{Enclosure, enclosure};
use crate::function::{self, Parsed, first_argument, inside, local, may_be_generic, mentions};
use crate::mistakes::Mistakes;
use crate::options::{self, Options};

pub(crate) fn attribute(kind: Kind, options: TokenStream, item: TokenStream) -> TokenStream {
    let mut mistakes = Mistakes::default();
    if syn::parse2::<syn::Stmt>(item.clone()).is_ok_and(|statement| matches!(statement, syn::Stmt::Local(_))) {
        mistakes.add(&item, "an inline step works only in the body of a `#[workflow]`: make this one a function");
        return quote!(#mistakes #item);
    }
    let Parsed { function: mut body, has_body } = match function::parse(item, "step", &mut mistakes) {
        Ok(parsed) => parsed,
        Err(item) => return item,
    };
    let (enclosure, has_self) = (enclosure(), body.sig.receiver().is_some());
    if enclosure == Some(Enclosure::Trait) || has_self && !has_body {
        let message = "a trait's method cannot be a step: write a step that takes `#[state] client: &dyn Trait`, and calls the method";
        mistakes.add(&body.sig.ident, message);
        return function::left_alone(body, &mistakes);
    } else if !has_body {
        mistakes.add(&body.sig.ident, "a step needs a body: write one in place of the `;`");
    } else if enclosure.is_some() && !has_self {
        let message = "a step in an `impl` block takes `&self`, which is the engine's state of that type: add it, or move the step \
                       out of the block";
        mistakes.add(&body.sig.ident, message);
    }
    let keys = [Policy::keys(kind), vec!["crate"]].concat();
    let mut options = Options::new(options::entries(options, &mut mistakes), &keys, &mut mistakes);
    let (library, policy) = (options.library(), Policy::read(kind, &mut options));
    let Some(name) = options.name(Some(&body.sig.ident)) else { return mistakes.into_token_stream() };

    let parameters = Parameters::read(&mut body, &library, &policy, &mut mistakes);
    let value_type = match Wrapper::of(&policy) {
        Some(wrapper) => wrapper.unwrapped(&body, &library),
        None => function::value_type(&body, &library, "step"),
    };
    let value_type = mistakes.catch(value_type).unwrap_or_else(|| stand_in(&body, &policy));
    let is_method = has_self || enclosure.is_some();
    let expansion = Step { body, is_method, library, name, policy, parameters, value_type }.expand(mistakes.is_empty());
    quote!(#mistakes #expansion)
}

struct Step {
    body: ItemFn,
    is_method: bool,
    library: Path,
    name: LitStr,
    policy: Policy,
    parameters: Parameters,
    value_type: TokenStream,
}

impl Step {
    /// If there was a mistake, `is_sound` is false and the generated function does nothing, so that it adds no error of its own.
    fn expand(self, is_sound: bool) -> TokenStream {
        let inside =
            if is_sound { [self.registration(), self.call()] } else { [quote!(), quote!(::core::unreachable!())] };
        let (cx, body_name) = (local("cx"), self.body_name());
        let Self { mut body, is_method, library, name, parameters, value_type, .. } = self;
        let signature = parameters.passed.iter().map(|Passed { name, ty, .. }| quote!(#name: #ty));
        let unused = (!is_sound).then(|| quote!(#[allow(unused)]));
        let outer_attributes = share_attributes(&mut body.attrs);
        let ident = std::mem::replace(&mut body.sig.ident, body_name);
        let (vis, generics, where_clause) = (&body.vis, &body.sig.generics, &body.sig.generics.where_clause);
        // The type of a `#[state]` or a `#[context]` must be the one that was given, such as `String`, and not a view of it.
        let exact_types = (parameters.supplies.takes_context || !parameters.supplies.states.is_empty())
            .then(|| quote!(#[allow(clippy::ptr_arg, clippy::borrowed_box)]));
        let body = quote! {
            /// The step's function as it was written, with no checkpoint, retry or timeout.
            #exact_types
            #[allow(dead_code, clippy::unused_async, clippy::missing_errors_doc, clippy::missing_panics_doc)]
            #body
        };
        let about = format!("The step `{}`. It holds the step's `body`.", name.value());
        let body = if is_method {
            body
        } else {
            quote! {
                #[doc = #about]
                #[allow(non_camel_case_types, dead_code, missing_copy_implementations)]
                #[derive(Debug)]
                #vis enum #ident {}

                impl #ident { #body }
            }
        };
        quote! {
            #(#outer_attributes)*
            #unused
            #vis async fn #ident #generics (#cx: &mut #library::Ctx<'_>, #(#signature),*)
                -> ::core::result::Result<#value_type, #library::Failure> #where_clause
            {
                #(#inside)*
            }

            #body
        }
    }

    fn body_name(&self) -> Ident {
        let ident = &self.body.sig.ident;
        if self.is_method { format_ident!("{ident}_body") } else { Ident::new("body", ident.span()) }
    }

    /// The static by which the library knows of the step.
    fn registration(&self) -> TokenStream {
        let Self { body, is_method, library, name, parameters, value_type, .. } = self;
        let private = quote!(#library::__private);
        let describe = match may_be_generic(value_type, body) {
            true => quote!(::core::option::Option::None),
            false => {
                quote!(::core::option::Option::Some(|shapes| #private::round_trip::described::<#value_type>().shape(shapes)))
            }
        };
        let is_nameable = |ty: &Type| !may_be_generic(ty, body);
        let site = parameters.supplies.site(library, &body.sig.ident.unraw().to_string(), *is_method, is_nameable);
        quote! {
            #[#private::linkme::distributed_slice(#private::STEP_NAMES)]
            #[linkme(crate = #private::linkme)]
            static __DURABLE_STEP: #private::StepFunction = #private::StepFunction { name: #name, describe: #describe, site: #site };
        }
    }

    fn call(&self) -> TokenStream {
        let Self { body, is_method, library, name, policy, parameters, value_type } = self;
        let (ident, generics, arguments) = (&body.sig.ident, generic_arguments(body), &parameters.arguments);
        let (place, body_name) = (ident.span(), self.body_name());
        let owner = if *is_method { quote_spanned!(place=> Self) } else { quote!(#ident) };
        let call = Call {
            library,
            name,
            policy,
            cx: local("cx").into_token_stream(),
            value_type: value_type.clone(),
            fingerprint: fingerprint(library, &parameters.passed),
            supplies: &parameters.supplies,
            owned: parameters.owned.clone(),
            prelude: TokenStream::new(),
            body: quote_spanned!(place=> #owner::#body_name::<#(#generics),*>(#(#arguments),*)),
            place,
            is_generic: !generics.is_empty() || parameters.passed.iter().any(|passed| mentions(&passed.ty, "impl")),
        };
        match &parameters.passed[..] {
            [argument] if policy.is_batched() => call.expand_batched(&argument.name),
            _ => call.expand(),
        }
    }
}

/// The type around the callers' `T` in the result of a step that polls or is batched. It must be written out: a trait could see through
/// an alias, but would report a wrong type once for each place where the expansion names `T`.
struct Wrapper {
    name: &'static str,
    mistake: &'static str,
}

impl Wrapper {
    fn of(policy: &Policy) -> Option<Self> {
        let (name, mistake) = if policy.is_batched() {
            (
                "Vec",
                "a step with `batch` must return `Result<Vec<T>, E>`, with the `Vec` written out: give one result for each call, in order",
            )
        } else {
            let mistake = "a step with `poll` must return `Result<Option<T>, E>`, with the `Option` written out: give `Ok(None)` to look \
                           again later, and `Ok(Some(value))` to end";
            policy.polls().then_some(("Option", mistake))?
        };
        Some(Self { name, mistake })
    }

    fn unwrapped(&self, function: &ItemFn, library: &Path) -> syn::Result<TokenStream> {
        let (found, place) = match &function.sig.output {
            ReturnType::Type(_, ty) => {
                (first_argument(ty).and_then(|value| inside(self.name, value)), ty.to_token_stream())
            }
            ReturnType::Default => (None, function.sig.ident.to_token_stream()),
        };
        let found = found.ok_or_else(|| syn::Error::new_spanned(place, self.mistake))?;
        function::value_type(function, library, "step").map(|_| found.to_token_stream())
    }
}

/// The value type to use for a step whose return type has been refused. It is the type that callers most likely expect,
/// so that they keep compiling.
fn stand_in(function: &ItemFn, policy: &Policy) -> TokenStream {
    struct Nameable;
    impl VisitMut for Nameable {
        fn visit_type_mut(&mut self, ty: &mut Type) {
            match ty {
                Type::ImplTrait(_) => *ty = parse_quote!(()),
                Type::Reference(reference) => reference.lifetime = Some(parse_quote!('static)),
                _ => {}
            }
            visit_mut::visit_type_mut(self, ty);
        }

        fn visit_lifetime_mut(&mut self, lifetime: &mut syn::Lifetime) {
            *lifetime = parse_quote!('static);
        }
    }
    let ReturnType::Type(_, mut ty) = function.sig.output.clone() else { return quote!(()) };
    Nameable.visit_type_mut(&mut ty);
    let value = match function::result_arguments(&ty).first() {
        Some(GenericArgument::Type(value)) => value,
        _ => &*ty,
    };
    Wrapper::of(policy).and_then(|wrapper| inside(wrapper.name, value)).unwrap_or(value).to_token_stream()
}

fn generic_arguments(function: &ItemFn) -> Vec<&Ident> {
    let names = function.sig.generics.params.iter().filter_map(|parameter| match parameter {
        GenericParam::Type(parameter) => Some(&parameter.ident),
        GenericParam::Const(parameter) => Some(&parameter.ident),
        GenericParam::Lifetime(_) => None,
    });
    names.collect()
}

/// Returns the attributes for the function that callers see. Docs, `deprecated` and `must_use` move there, lint levels
/// apply to both functions, and the rest, such as `#[tracing::instrument]`, stay with the body.
fn share_attributes(attributes: &mut Vec<Attribute>) -> Vec<Attribute> {
    let is_outer = |attribute: &Attribute, names: &[&str]| {
        matches!(attribute.style, syn::AttrStyle::Outer) && names.iter().any(|name| attribute.path().is_ident(name))
    };
    let mut shared: Vec<_> = attributes.extract_if(.., |a| is_outer(a, &["doc", "deprecated", "must_use"])).collect();
    shared.extend(attributes.iter().filter(|a| is_outer(a, &["allow", "warn", "deny", "forbid"])).cloned());
    shared
}

//! A step that is a function.
//!
//! The function as written becomes `name::body`. A generated function takes over its name, and has the context as its
//! first parameter.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::visit_mut::{self, VisitMut};
use syn::{
    Attribute, GenericArgument, GenericParam, Ident, ItemFn, PatType, Path, PathArguments, ReturnType, Type,
    parse_quote,
};

use super::Kind;
use super::expand::{Call, Supplies};
use super::policy::Policy;
use crate::function::{self, last_segment, local, mentions, name_of, reference, take_attribute};
use crate::mistakes::Mistakes;
use crate::options::{self, Options};

pub(crate) fn attribute(kind: Kind, options: TokenStream, item: TokenStream) -> TokenStream {
    let mut mistakes = Mistakes::default();
    if syn::parse2::<syn::Stmt>(item.clone()).is_ok_and(|statement| matches!(statement, syn::Stmt::Local(_))) {
        mistakes.add(&item, "an inline step works only in the body of a `#[workflow]`: make this one a function");
        return quote!(#mistakes #item);
    }
    let mut body = match function::parse(item, "step", &mut mistakes) {
        Ok(function) => function,
        Err(item) => return item,
    };
    let keys = [Policy::keys(kind), vec!["crate"]].concat();
    let mut options = Options::new(options::entries(options, &mut mistakes), &keys, &mut mistakes);
    let (library, policy) = (options.library(), Policy::read(kind, &mut options));
    let Some(name) = options.name(Some(&body.sig.ident)) else { return mistakes.into_token_stream() };

    let parameters = Parameters::read(&mut body, &library, &policy, &mut mistakes);
    let value_type =
        if policy.polls() { polled_type(&body, &library) } else { function::value_type(&body, &library, "step") };
    let value_type = mistakes.catch(value_type).unwrap_or_else(|| stand_in(&body, &policy));
    let (ident, cx) = (body.sig.ident.clone(), local("cx"));
    let signature = parameters.passed.iter().map(|Passed { name, ty, .. }| quote!(#name: #ty));
    let signature = quote!(#cx: &mut #library::Ctx<'_>, #(#signature),*);

    let call = match mistakes.is_empty().then(|| value_type.clone()) {
        None => quote!(::core::unreachable!()),
        Some(value_type) => {
            let (generics, arguments) = (generic_arguments(&body), &parameters.arguments);
            let place = ident.span();
            let is_generic =
                !generics.is_empty() || parameters.passed.iter().any(|passed| mentions(&passed.ty, "impl"));
            let body = quote_spanned!(place=> #ident::body::<#(#generics),*>(#(#arguments),*));
            let fingerprint = fingerprint(&library, &parameters.passed);
            let (library, name, policy, supplies) = (&library, &name, &policy, parameters.supplies);
            Call {
                library,
                name,
                policy,
                cx: quote!(#cx),
                value_type,
                fingerprint,
                supplies,
                prelude: TokenStream::new(),
                body,
                place,
                is_generic,
            }
            .expand()
        }
    };
    // A static cannot name the function's generic parameters.
    let has_own_type = generic_arguments(&body).iter().all(|generic| !mentions(&value_type, &generic.to_string()));
    let describe = match mistakes.is_empty() && has_own_type {
        true => {
            quote!(::core::option::Option::Some(|shapes| #library::__private::round_trip::described::<#value_type>().shape(shapes)))
        }
        false => quote!(::core::option::Option::None),
    };
    let unused = (!mistakes.is_empty()).then(|| quote!(#[allow(unused)]));

    let outer_attributes = share_attributes(&mut body.attrs);
    let (vis, generics, where_clause) =
        (body.vis.clone(), body.sig.generics.clone(), &body.sig.generics.where_clause.clone());
    body.sig.ident = Ident::new("body", ident.span());
    let about = format!("The step `{}`. It holds the step's `body`.", name.value());
    quote! {
        #mistakes

        #(#outer_attributes)*
        #unused
        #vis async fn #ident #generics (#signature) -> ::core::result::Result<#value_type, #library::Failure> #where_clause {
            #[#library::__private::linkme::distributed_slice(#library::__private::STEP_NAMES)]
            #[linkme(crate = #library::__private::linkme)]
            static __DURABLE_STEP: #library::__private::StepFunction = #library::__private::StepFunction { name: #name, describe: #describe };
            #call
        }

        #[doc = #about]
        #[allow(non_camel_case_types, dead_code, missing_copy_implementations)]
        #[derive(Debug)]
        #vis enum #ident {}

        impl #ident {
            /// The step's function as it was written, with no checkpoint, retry or timeout.
            #[allow(dead_code, clippy::unused_async, clippy::missing_errors_doc, clippy::missing_panics_doc)]
            #body
        }
    }
}

/// A parameter that the step's caller passes.
struct Passed {
    name: Ident,
    ty: Type,
    checked: bool,
}

#[derive(Default)]
struct Parameters {
    passed: Vec<Passed>,
    supplies: Supplies,
    has_transaction: bool,
    /// What the body is called with.
    arguments: Vec<TokenStream>,
}

impl Parameters {
    /// Reads the function's parameters, and removes their `#[state]`, `#[attempt]` and `#[unchecked]` attributes.
    fn read(function: &mut ItemFn, library: &Path, policy: &Policy, mistakes: &mut Mistakes) -> Self {
        let mut parameters = Self::default();
        for parameter in function::parameters(function) {
            let argument = parameters.argument(parameter, library, policy, mistakes);
            parameters.arguments.push(argument);
        }
        if policy.kind == Kind::Tx && !parameters.has_transaction {
            mistakes.add(
                &function.sig.ident,
                "a tx step needs a parameter for its transaction: add `tx: &mut sqlx::PgTransaction<'_>`",
            );
        }
        parameters
    }

    fn argument(
        &mut self,
        parameter: &mut PatType,
        library: &Path,
        policy: &Policy,
        mistakes: &mut Mistakes,
    ) -> TokenStream {
        let [state, attempt, unchecked] =
            ["state", "attempt", "unchecked"].map(|m| take_attribute(&mut parameter.attrs, m));
        let ty = &*parameter.ty;
        if state.is_some() {
            return self.supplies.state(ty, mistakes);
        }
        if attempt.is_some() {
            if reference(ty).is_none_or(|reference| reference.mutability.is_some()) {
                mistakes.add(ty, "an `#[attempt]` parameter has the type `&durable::Attempt`");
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
        if policy.repeats() && reference(ty).is_none() {
            let private = function::private(library, ty.span());
            quote_spanned!(ty.span()=> #private::for_each_attempt::<_>(&#name))
        } else {
            name.into_token_stream()
        }
    }
}

fn fingerprint(library: &Path, passed: &[Passed]) -> TokenStream {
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

/// The `T` of a polling step's `Result<Option<T>, E>`. The `Option` must be written out: a trait could see through an alias, but
/// would report a type that is no `Option` once for each place where the expansion names `T`.
fn polled_type(function: &ItemFn, library: &Path) -> syn::Result<TokenStream> {
    let (found, place) = match &function.sig.output {
        ReturnType::Type(_, ty) => (first_argument(ty).and_then(inside_option), ty.to_token_stream()),
        ReturnType::Default => (None, function.sig.ident.to_token_stream()),
    };
    let message = "a step with `poll` must return `Result<Option<T>, E>`, with the `Option` written out: give `Ok(None)` \
                   to look again later, and `Ok(Some(value))` to end";
    let found = found.ok_or_else(|| syn::Error::new_spanned(place, message))?;
    function::value_type(function, library, "step").map(|_| found.to_token_stream())
}

fn first_argument(ty: &Type) -> Option<&Type> {
    let PathArguments::AngleBracketed(arguments) = &last_segment(ty)?.arguments else { return None };
    arguments.args.iter().find_map(|argument| if let GenericArgument::Type(ty) = argument { Some(ty) } else { None })
}

fn inside_option(ty: &Type) -> Option<&Type> {
    first_argument(ty).filter(|_| last_segment(ty).is_some_and(|last| last.ident == "Option"))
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
    inside_option(value).filter(|_| policy.polls()).unwrap_or(value).to_token_stream()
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

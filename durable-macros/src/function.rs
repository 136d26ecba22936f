//! The parsing and the checks of an annotated function that workflows and steps share.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::visit::Visit;
use syn::{
    Attribute, FnArg, ForeignItemFn, GenericArgument, Ident, ItemFn, Pat, PatType, Path, PathArguments, PathSegment,
    ReturnType, Token, Type, TypeReference, parse_quote,
};

use crate::mistakes::Mistakes;

/// An annotated function.
pub(crate) struct Parsed {
    /// If it was written without a body, it has one that never returns.
    pub function: ItemFn,
    pub has_body: bool,
}

/// Parses the function, or returns the item unchanged with an error.
pub(crate) fn parse(item: TokenStream, what: &str, mistakes: &mut Mistakes) -> Result<Parsed, TokenStream> {
    let mut parsed = match (syn::parse2(item.clone()), syn::parse2(item.clone())) {
        (Ok(syn::Item::Fn(function)), _) => Parsed { function, has_body: true },
        (_, Ok(ForeignItemFn { attrs, vis, sig, .. })) => {
            let function = parse_quote!(#(#attrs)* #[allow(unused)] #vis #sig { ::core::unreachable!() });
            Parsed { function, has_body: false }
        }
        // The compiler has already reported the syntax error, with a better message.
        (Err(_), _) => return Err(item),
        (Ok(_), _) => {
            let error =
                syn::Error::new(Span::call_site(), format!("a {what} must be an `async fn`")).into_compile_error();
            return Err(quote!(#error #item));
        }
    };
    let signature = &mut parsed.function.sig;
    if signature.asyncness.is_none() {
        mistakes.add(signature.fn_token, format!("a {what} must be async: write `async fn`"));
        signature.asyncness = Some(Token![async](signature.fn_token.span));
    }
    Ok(parsed)
}

/// Gives up on a function that cannot be expanded where it is. It is left as an ordinary one, after the mistakes.
pub(crate) fn left_alone(mut function: ItemFn, mistakes: &Mistakes) -> TokenStream {
    const MARKERS: [&str; 5] = ["state", "attempt", "context", "unchecked", "input"];
    for parameter in parameters(&mut function) {
        parameter.attrs.retain(|attribute| !MARKERS.iter().any(|marker| attribute.path().is_ident(marker)));
    }
    quote!(#mistakes #function)
}

pub(crate) fn parameters(function: &mut ItemFn) -> impl Iterator<Item = &mut PatType> {
    function.sig.inputs.iter_mut().filter_map(|input| match input {
        FnArg::Typed(typed) => Some(typed),
        FnArg::Receiver(_) => None,
    })
}

/// The `T` of the function's `Result<T, E>`, through any alias.
pub(crate) fn value_type(function: &ItemFn, library: &Path, what: &str) -> syn::Result<TokenStream> {
    const NOT_RESULTS: [&str; 9] = ["Option", "Vec", "String", "bool", "i32", "i64", "u32", "u64", "usize"];
    let ReturnType::Type(_, ty) = &function.sig.output else {
        let message = format!("a {what} must return a `Result`: add `-> Result<(), durable::Failure>`");
        return Err(syn::Error::new_spanned(&function.sig.ident, message));
    };
    let (last, arguments) = (last_segment(ty), result_arguments(ty));
    let value = arguments.first().map_or(ty.to_token_stream(), ToTokens::to_token_stream);

    let mut unstorable = Unstorable(None);
    match arguments.first() {
        Some(value) => unstorable.visit_generic_argument(value),
        None => unstorable.visit_type(ty),
    }
    if let Some((place, why)) = unstorable.0 {
        return Err(syn::Error::new_spanned(place, format!("a {what}'s result is stored and read back, so {why}")));
    }
    if matches!(**ty, Type::Tuple(_)) || last.is_some_and(|last| NOT_RESULTS.iter().any(|name| last.ident == name)) {
        return Err(syn::Error::new_spanned(
            ty,
            format!("a {what} must return a `Result`: wrap this in `Result<_, durable::Failure>`"),
        ));
    }
    let private = private(library, value.span());
    let is_result_by_name = last.is_none_or(|last| last.ident.to_string().ends_with("Result"));
    Ok(match arguments.len() {
        2 => value,
        _ if is_result_by_name || may_be_generic(ty, function) || has_lifetime(ty) => {
            quote_spanned!(value.span()=> <#ty as #private::Returns>::Value)
        }
        // This is an alias or a mistake, and only the compiler can tell which.
        _ => quote_spanned! {value.span()=>
            <#ty as #private::ValueOf<{
                #[allow(unused_imports)]
                use #private::MaybeResult as _;
                #private::Returned::<#ty>::IS_RESULT
            }>>::Value
        },
    })
}

/// Whether a type in the function's signature may depend on a generic parameter, so that a constant or a static cannot name it. The
/// parameters of an `impl` block cannot be seen from a method, and are taken to be named by a capital letter.
pub(crate) fn may_be_generic(ty: &impl ToTokens, function: &ItemFn) -> bool {
    let generics = &function.sig.generics;
    let own = generics.type_params().map(|it| &it.ident).chain(generics.const_params().map(|it| &it.ident));
    let mut names: Vec<String> = own.map(Ident::to_string).chain(["Self".to_owned(), "impl".to_owned()]).collect();
    names.extend(('A'..='Z').filter(|_| function.sig.receiver().is_some()).map(String::from));
    names.iter().any(|name| mentions(ty, name))
}

fn has_lifetime(ty: &Type) -> bool {
    ty.to_token_stream().to_string().contains(['\'', '&'])
}

/// What is between the angle brackets, if the type is called `Result`.
pub(crate) fn result_arguments(ty: &Type) -> Vec<&GenericArgument> {
    match last_segment(ty).filter(|segment| segment.ident == "Result").map(|segment| &segment.arguments) {
        Some(PathArguments::AngleBracketed(arguments)) => arguments.args.iter().collect(),
        _ => Vec::new(),
    }
}

/// Finds an `impl Trait` or a borrow in a result type. The expansion could not even name such a type in its signatures.
struct Unstorable(Option<(TokenStream, &'static str)>);

impl Visit<'_> for Unstorable {
    fn visit_type_impl_trait(&mut self, ty: &syn::TypeImplTrait) {
        self.0 = Some((ty.to_token_stream(), "its type must have a name: return a concrete `RoundTrip` type"));
    }

    fn visit_type_reference(&mut self, ty: &TypeReference) {
        self.0 = Some((ty.to_token_stream(), "it cannot borrow: return an owned type, such as `String` for `&str`"));
    }

    fn visit_lifetime(&mut self, lifetime: &syn::Lifetime) {
        if lifetime.ident != "static" {
            self.0 = Some((lifetime.to_token_stream(), "it cannot borrow: return an owned type"));
        }
    }
}

pub(crate) fn first_argument(ty: &Type) -> Option<&Type> {
    let PathArguments::AngleBracketed(arguments) = &last_segment(ty)?.arguments else { return None };
    arguments.args.iter().find_map(|argument| if let GenericArgument::Type(ty) = argument { Some(ty) } else { None })
}

/// The `T` of a type that is written as `wrapper<T>`.
pub(crate) fn inside<'t>(wrapper: &str, ty: &'t Type) -> Option<&'t Type> {
    first_argument(ty).filter(|_| last_segment(ty).is_some_and(|last| last.ident == wrapper))
}

pub(crate) fn last_segment(ty: &Type) -> Option<&PathSegment> {
    match ty {
        Type::Path(path) => path.path.segments.last(),
        Type::Group(group) => last_segment(&group.elem),
        _ => None,
    }
}

/// The path of the library's `__private` module, with a span that makes an error about a call into it point at the
/// user's code.
pub(crate) fn private(library: &Path, span: Span) -> TokenStream {
    let tokens = quote!(#library::__private).into_iter().map(|mut token| {
        token.set_span(token.span().located_at(span));
        token
    });
    tokens.collect()
}

/// A variable that the user's code cannot see or shadow.
pub(crate) fn local(name: &str) -> Ident {
    Ident::new(name, Span::mixed_site())
}

pub(crate) fn name_of(pattern: &Pat) -> Option<&Ident> {
    match pattern {
        Pat::Ident(binding) => Some(&binding.ident),
        Pat::Type(typed) => name_of(&typed.pat),
        _ => None,
    }
}

pub(crate) fn reference(ty: &Type) -> Option<&TypeReference> {
    match ty {
        Type::Reference(reference) => Some(reference),
        Type::Group(group) => reference(&group.elem),
        Type::Paren(paren) => reference(&paren.elem),
        _ => None,
    }
}

/// Whether the type, as written, mentions this name.
pub(crate) fn mentions(ty: &impl ToTokens, name: &str) -> bool {
    ty.to_token_stream().to_string().split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == name)
}

/// A closure from a reference to an error to the value that a failure can keep of it.
pub(crate) fn value_of_error(library: &Path, span: Span) -> TokenStream {
    let (error, private) = (Ident::new("error", span), private(library, span));
    quote_spanned!(span=> |#error| #private::typed_error(#error).value())
}

pub(crate) fn take_attribute(attributes: &mut Vec<Attribute>, name: &str) -> Option<Attribute> {
    attributes.iter().position(|attribute| attribute.path().is_ident(name)).map(|at| attributes.remove(at))
}

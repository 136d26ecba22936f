//! `#[derive(TypedFailure)]`.

use proc_macro2::TokenStream;
use quote::quote;
use syn::DeriveInput;

use crate::mistakes::Mistakes;
use crate::options::{self, Options};

pub(crate) fn derive(input: TokenStream) -> syn::Result<TokenStream> {
    let (DeriveInput { attrs, ident, generics, .. }, mut mistakes) = (syn::parse2(input)?, Mistakes::default());
    let attributes = attrs.iter().filter(|attribute| attribute.path().is_ident("failure"));
    let entries = attributes.flat_map(|attribute| options::entries_of(attribute, &mut mistakes)).collect();
    let mut options = Options::new(entries, &["name", "crate"], &mut mistakes);
    let (library, name) = (options.library(), options.name(Some(&ident)));
    let private = quote!(#library::__private);

    // A static cannot be generic.
    let registration = generics.params.is_empty().then(|| {
        quote! {
            const _: () = {
                #[allow(unused_imports)]
                use #private::FindsNothing as _;

                #[#private::linkme::distributed_slice(#private::TYPED_FAILURES)]
                #[linkme(crate = #private::linkme)]
                static __DURABLE_FAILURE: #private::FindValue = #private::Finder::<#ident>::FIND;
            };
        }
    });
    let (parameters, arguments, where_clause) = generics.split_for_impl();
    let bounds = where_clause.into_iter().flat_map(|clause| &clause.predicates);
    let supertraits = (!generics.params.is_empty()).then(|| quote!(Self: #library::RoundTrip + ::core::fmt::Display));
    Ok(quote! {
        #mistakes
        impl #parameters #library::TypedFailure for #ident #arguments where #(#bounds,)* #supertraits {
            const NAME: &'static str = #name;
        }
        #registration
    })
}

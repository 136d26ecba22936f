//! A workflow's parameters after the context, which are stored as one JSON object.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::{Ident, LitStr, PatType, Path, Type, parse_quote};

use crate::function::{local, mentions, name_of, reference, take_attribute};
use crate::mistakes::Mistakes;
use crate::options::{self, Options};

pub(super) struct Input(Vec<Parameter>);

struct Parameter {
    /// Its name in `start`, and as a field.
    name: Ident,
    /// Its name in the function.
    written: String,
    key: LitStr,
    ty: Type,
    default: Option<TokenStream>,
    /// The parameter has a mistake that has been reported, and is left out of the struct.
    refused: bool,
}

impl Input {
    /// Reads the parameters, and removes their `#[input]` attributes, which they must not have if the input `is_declared` elsewhere.
    pub fn read<'a>(
        parameters: impl Iterator<Item = &'a mut PatType>,
        is_declared: bool,
        mistakes: &mut Mistakes,
    ) -> Self {
        let mut read: Vec<Parameter> = Vec::new();
        for (place, parameter) in parameters.enumerate() {
            if is_declared && let Some(attribute) = take_attribute(&mut parameter.attrs, "input") {
                mistakes.add(attribute, "`#[input]` belongs on the declaration, which says how the input is stored");
            }
            let mut parameter = Parameter::read(place, parameter, mistakes);
            if read.iter().any(|earlier| earlier.key.value() == parameter.key.value()) {
                mistakes.add(&parameter.key, "another parameter is stored under this key");
                parameter.refused = true;
            }
            read.push(parameter);
        }
        Self(read)
    }

    fn stored(&self) -> impl Iterator<Item = &Parameter> {
        self.0.iter().filter(|parameter| !parameter.refused)
    }

    pub fn fields(&self) -> Vec<&Ident> {
        self.stored().map(|parameter| &parameter.name).collect()
    }

    pub fn types(&self) -> Vec<&Type> {
        self.stored().map(|parameter| &parameter.ty).collect()
    }

    /// A hash of the parameters' names in their order, by which an implementation is checked against its declaration.
    pub fn hash_of_names(&self) -> u64 {
        let names: Vec<&str> = self.stored().map(|parameter| parameter.written.trim_start_matches('_')).collect();
        BuildHasherDefault::<DefaultHasher>::default().hash_one(names)
    }

    pub fn parameters(&self) -> TokenStream {
        let each = self.0.iter().map(|Parameter { name, ty, refused, .. }| match refused {
            true => quote!(_: impl ::core::marker::Sized),
            false => quote!(#name: #ty),
        });
        quote!(#(#each),*)
    }

    pub fn construct(&self) -> TokenStream {
        let fields = self.fields();
        quote!(__DurableInput(__DurableFields { #(#fields),* }))
    }

    /// An expression for the input's stored shape, which uses the `Shapes` with this name.
    pub fn describe(&self, library: &Path, shapes: &Ident) -> TokenStream {
        let private = quote!(#library::__private::round_trip);
        let members = self.stored().map(|Parameter { key, ty, default, .. }| {
            let has_default = default.is_some();
            quote!((#key, &[], #has_default, #private::described::<#ty>().shape(#shapes)))
        });
        quote!(#private::StoredShape::of_struct([#(#members),*], [], true))
    }

    /// Declares `__DurableInput`, and its codec `__DURABLE_INPUT`.
    ///
    /// The fields' types are generic parameters that are filled in at one place, so a type that is not `RoundTrip` gets
    /// only one error. Decoding refuses an unknown key, because ignoring it would run the workflow on only part of its
    /// input.
    pub fn declare(&self, library: &Path) -> TokenStream {
        let (private, serde) = (quote!(#library::__private), quote!(#library::__private::serde));
        let (mut fields, mut bounds, mut items) = (TokenStream::new(), TokenStream::new(), TokenStream::new());
        let generics: Vec<Ident> = (0..self.stored().count()).map(|place| format_ident!("__T{place}")).collect();
        for (Parameter { name, key, ty, default, .. }, generic) in self.stored().zip(&generics) {
            bounds.extend(quote!(#generic: #library::RoundTrip,));
            let default = default.as_ref().map(|value| {
                let filler = format_ident!("__DurableDefault{generic}");
                items.extend(quote! {
                    #[allow(non_camel_case_types)]
                    trait #filler { fn fill() -> Self; }
                    impl #filler for #ty { fn fill() -> Self { #value } }
                });
                bounds.extend(quote!(#generic: #filler,));
                let fill = format!("{filler}::fill");
                quote!(default = #fill)
            });
            fields.extend(quote!(#[serde(rename = #key, #default)] #name: #generic,));
        }
        let types = self.types();
        let (serde_path, serde_bounds) = (serde.to_string(), bounds.to_string());
        quote! {
            #items

            #[derive(#serde::Serialize, #serde::Deserialize)]
            #[serde(crate = #serde_path, bound = #serde_bounds)]
            #[serde(deny_unknown_fields, expecting = "an object keyed by parameter name")]
            struct __DurableFields<#(#generics),*> { #fields }

            #[allow(missing_debug_implementations, missing_copy_implementations, unreachable_pub)]
            pub struct __DurableInput(__DurableFields<#(#types),*>);

            const __DURABLE_INPUT: #private::Codec<__DurableInput> = {
                const fn parameters<#(#generics),*>() -> #private::Codec<__DurableFields<#(#generics),*>> where #bounds {
                    #private::Codec::new()
                }
                const FIELDS: #private::Codec<__DurableFields<#(#types),*>> = parameters::<#(#types),*>();
                #private::Codec {
                    encode: |input, limit| (FIELDS.encode)(&input.0, limit),
                    decode: |json| (FIELDS.decode)(json).map(__DurableInput),
                    accepts: FIELDS.accepts,
                }
            };
        }
    }
}

impl Parameter {
    fn read(place: usize, parameter: &mut PatType, mistakes: &mut Mistakes) -> Self {
        let entries = take_attribute(&mut parameter.attrs, "input").map(|a| options::entries_of(&a, mistakes));
        let mut options = Options::new(entries.unwrap_or_default(), &["rename", "default"], mistakes);
        let renamed = options.string("rename", "order");
        let default = options.entry("default").map(|(key, value)| {
            let value = value.unwrap_or_else(|| parse_quote!(::core::default::Default::default()));
            quote_spanned!(key.span()=> #value)
        });

        let (ty, written) = (&*parameter.ty, name_of(&parameter.pat));
        let key = renamed.or_else(|| written.map(|name| LitStr::new(&name.unraw().to_string(), name.span())));
        let for_steps = ["state", "attempt", "context"].map(|marker| take_attribute(&mut parameter.attrs, marker));
        let problem = if let Some(marker) = for_steps.into_iter().flatten().next() {
            Some((
                marker.into_token_stream(),
                "only a step can have this: a workflow's parameters are its stored input",
            ))
        } else if reference(ty).is_some() || mentions(ty, "impl") {
            Some((ty.to_token_stream(), "a workflow's input is stored and read back, so it needs an owned, named type"))
        } else if key.is_none() {
            let message =
                "an input is stored under its parameter's name: give it one, or add `#[input(rename = \"..\")]`";
            Some((parameter.pat.to_token_stream(), message))
        } else {
            None
        };
        let refused = problem.map(|(place, message)| mistakes.add(place, message)).is_some();

        let name = written.filter(|name| !name.to_string().starts_with('_')).cloned();
        let name = name.unwrap_or_else(|| local(&format!("__input{place}")));
        let key = key.unwrap_or_else(|| LitStr::new(&name.to_string(), name.span()));
        Self { name, written: written.map(Ident::to_string).unwrap_or_default(), key, ty: ty.clone(), default, refused }
    }
}

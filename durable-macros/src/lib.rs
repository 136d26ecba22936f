//! The macros of `durable-postgres`. Use them through that crate, which documents them.
//!
//! Each macro parses, checks and expands. It reports every mistake that it finds and still expands as well
//! as it can, so that one mistake gives one error and the function's callers keep compiling.
#![allow(missing_docs, reason = "rustdoc would append it to the documentation on the re-exports")]

mod blocks;
mod enclosure;
mod function;
mod mistakes;
mod options;
mod round_trip;
mod step;
mod typed_failure;
mod versioned;
mod workflow;

use proc_macro::TokenStream;

#[proc_macro_attribute]
pub fn workflow(options: TokenStream, item: TokenStream) -> TokenStream {
    workflow::attribute(options.into(), item.into()).into()
}

#[proc_macro_attribute]
pub fn step(options: TokenStream, item: TokenStream) -> TokenStream {
    step::attribute(step::Kind::Plain, options.into(), item.into()).into()
}

#[proc_macro_attribute]
pub fn tx_step(options: TokenStream, item: TokenStream) -> TokenStream {
    step::attribute(step::Kind::Tx, options.into(), item.into()).into()
}

#[proc_macro_derive(RoundTrip, attributes(durable, serde))]
pub fn round_trip(item: TokenStream) -> TokenStream {
    round_trip::derive(item.into()).into()
}

#[proc_macro_derive(TypedFailure, attributes(failure))]
pub fn typed_failure(item: TokenStream) -> TokenStream {
    typed_failure::derive(item.into()).unwrap_or_else(syn::Error::into_compile_error).into()
}

#[doc(hidden)]
#[proc_macro_attribute]
pub fn versioned(_options: TokenStream, item: TokenStream) -> TokenStream {
    versioned::attribute(item.into()).unwrap_or_else(syn::Error::into_compile_error).into()
}

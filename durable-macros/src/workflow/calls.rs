//! Lists the calls in a workflow's body that may be of steps, so that a launch can look for those steps' states.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::ext::IdentExt;
use syn::visit::{self, Visit};
use syn::{Block, Expr, ExprCall, Ident, Item, Local, Macro, Path};

use super::concurrency::{context_of, expressions_in};
use crate::step::inline::{is_step, site_name};

/// An expression of type `&[CallSite]`.
pub(super) fn call_sites(body: &Block, cx: &Ident, library: &Path) -> TokenStream {
    let mut finder = Finder { cx, library, sites: Vec::new() };
    finder.visit_block(body);
    let sites = finder.sites;
    quote!(&[#(#sites),*])
}

struct Finder<'a> {
    cx: &'a Ident,
    library: &'a Path,
    sites: Vec<TokenStream>,
}

impl Finder<'_> {
    fn add(&mut self, qualifier: Option<String>, function: &str) {
        let library = self.library;
        let qualifier = qualifier.map_or(quote!(None), |qualifier| quote!(Some(#qualifier)));
        self.sites.push(quote! {
            #library::__private::CallSite { qualifier: ::core::option::Option::#qualifier, function: #function }
        });
    }
}

impl Visit<'_> for Finder<'_> {
    fn visit_item(&mut self, _: &Item) {}

    fn visit_local(&mut self, local: &Local) {
        if is_step(local) { self.add(None, &site_name(local)) } else { visit::visit_local(self, local) }
    }

    fn visit_expr_call(&mut self, call: &ExprCall) {
        visit::visit_expr_call(self, call);
        let Expr::Path(callee) = &*call.func else { return };
        let mut names = callee.path.segments.iter().rev().map(|segment| segment.ident.unraw().to_string());
        let Some(function) = names.next() else { return };
        let takes_context = |first: &Expr| matches!(first, Expr::Reference(_)) || context_of(first) == Some(self.cx);
        if call.args.first().is_some_and(takes_context) {
            // In `<dyn Gateway>::charge`, the type's name is its last word.
            let own_type = callee.qself.as_ref().and_then(|it| it.ty.to_token_stream().into_iter().last());
            self.add(own_type.map(|name| name.to_string()).or(names.next()), &function);
        }
    }

    fn visit_macro(&mut self, call: &Macro) {
        expressions_in(call).iter().for_each(|expr| self.visit_expr(expr));
    }
}

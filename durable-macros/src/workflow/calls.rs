//! Lists the calls in a workflow's body that may be of steps, so that a launch can look for those steps' states.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::ext::IdentExt;
use syn::visit::{self, Visit};
use syn::{BinOp, Block, Expr, ExprCall, Ident, Item, Macro, Path, Stmt};

use super::concurrency::{context_of, expressions_in};
use crate::function::mentions;
use crate::step::inline::{is_step, site_name};

/// An expression of type `&[CallSite]`.
pub(super) fn call_sites(body: &Block, cx: &Ident, library: &Path) -> TokenStream {
    let mut finder = Finder { cx, library, sites: Vec::new(), is_conditional: false, may_have_left: false };
    finder.visit_block(body);
    let sites = finder.sites;
    quote!(&[#(#sites),*])
}

struct Finder<'a> {
    cx: &'a Ident,
    library: &'a Path,
    sites: Vec<TokenStream>,
    /// Inside code that a run may pass by.
    is_conditional: bool,
    /// After code by which a run may complete early, or leave a loop.
    may_have_left: bool,
}

impl Finder<'_> {
    fn add(&mut self, qualifier: Option<String>, function: &str, is_awaited: bool) {
        let (library, is_certain) = (self.library, is_awaited && !self.is_conditional && !self.may_have_left);
        let qualifier = qualifier.map_or(quote!(None), |qualifier| quote!(Some(#qualifier)));
        self.sites.push(quote! {
            #library::__private::CallSite { qualifier: ::core::option::Option::#qualifier, function: #function, is_certain: #is_certain }
        });
    }

    fn call(&mut self, call: &ExprCall, is_awaited: bool) {
        call.args.iter().for_each(|argument| self.visit_expr(argument));
        let Expr::Path(callee) = &*call.func else { return self.visit_expr(&call.func) };
        let mut names = callee.path.segments.iter().rev().map(|segment| segment.ident.unraw().to_string());
        let Some(function) = names.next() else { return };
        self.may_have_left |= function == "continue_as_new";
        let takes_context = |first: &Expr| matches!(first, Expr::Reference(_)) || context_of(first) == Some(self.cx);
        if call.args.first().is_some_and(takes_context) {
            // In `<dyn Gateway>::charge`, the type's name is its last word.
            let own_type = callee.qself.as_ref().and_then(|it| it.ty.to_token_stream().into_iter().last());
            self.add(own_type.map(|name| name.to_string()).or(names.next()), &function, is_awaited);
        }
    }

    fn conditionally(&mut self, visit: impl FnOnce(&mut Self)) {
        let was_conditional = std::mem::replace(&mut self.is_conditional, true);
        visit(self);
        self.is_conditional = was_conditional;
    }
}

impl Visit<'_> for Finder<'_> {
    fn visit_item(&mut self, _: &Item) {}

    fn visit_stmt(&mut self, statement: &Stmt) {
        let is_configured = statement.to_token_stream().into_iter().take(2).any(|token| mentions(&token, "cfg"));
        match statement {
            _ if is_configured && !self.is_conditional => self.conditionally(|finder| finder.visit_stmt(statement)),
            Stmt::Local(local) => {
                let Some(init) = &local.init else { return };
                if is_step(local) {
                    self.add(None, &site_name(local), true)
                } else {
                    self.visit_expr(&init.expr)
                }
                init.diverge
                    .iter()
                    .for_each(|(_, otherwise)| self.conditionally(|finder| finder.visit_expr(otherwise)));
            }
            other => visit::visit_stmt(self, other),
        }
    }

    fn visit_expr(&mut self, expr: &Expr) {
        match expr {
            Expr::Await(awaited) if let Expr::Call(call) = &*awaited.base => self.call(call, true),
            Expr::Call(call) => self.call(call, false),
            Expr::If(it) => {
                self.visit_expr(&it.cond);
                self.conditionally(|finder| finder.visit_block(&it.then_branch));
                self.conditionally(|finder| {
                    it.else_branch.iter().for_each(|(_, otherwise)| finder.visit_expr(otherwise))
                });
            }
            Expr::Match(it) => {
                self.visit_expr(&it.expr);
                self.conditionally(|finder| it.arms.iter().for_each(|arm| finder.visit_arm(arm)));
            }
            Expr::Binary(it) if matches!(it.op, BinOp::And(_) | BinOp::Or(_)) => {
                self.visit_expr(&it.left);
                self.conditionally(|finder| finder.visit_expr(&it.right));
            }
            Expr::Async(_) | Expr::Closure(_) | Expr::ForLoop(_) | Expr::While(_) => {
                self.conditionally(|finder| visit::visit_expr(finder, expr));
            }
            _ => {
                visit::visit_expr(self, expr);
                self.may_have_left |= matches!(expr, Expr::Return(_) | Expr::Break(_) | Expr::Continue(_));
            }
        }
    }

    fn visit_macro(&mut self, call: &Macro) {
        self.conditionally(|finder| expressions_in(call).iter().for_each(|expr| finder.visit_expr(expr)));
        self.may_have_left |= ["return", "break", "continue"].iter().any(|word| mentions(&call.tokens, word));
    }
}

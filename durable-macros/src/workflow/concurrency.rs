//! Makes the borrow checker's error for two operations at once on one context say what to do.
//!
//! A macro cannot refuse such code itself, because a helper that is given the context may not keep it borrowed. What it can do is give
//! the variable a name that has the remedy in it. That changes nothing in code that compiles.

use proc_macro2::{Group, TokenStream, TokenTree};
use quote::format_ident;
use syn::parse::{ParseStream, Parser};
use syn::visit::{self, Visit};
use syn::{Block, Expr, ExprCall, Ident, Item, Local, Macro, Token};

use crate::function::name_of;

/// The contexts that seem to be given to two futures in one `join!`, `select!` or the like.
pub(super) fn shared_contexts(body: &Block, cx: &Ident) -> Vec<Ident> {
    let mut checker = Checker { contexts: vec![cx.clone()], shared: Vec::new() };
    checker.visit_block(body);
    checker.shared
}

/// Renames these variables throughout a function, unless it uses one of their names in a way that this could break.
pub(super) fn rename(function: TokenStream, shared: &[Ident]) -> TokenStream {
    let text = if shared.is_empty() { return function } else { function.to_string().replace(char::is_whitespace, "") };
    let is_only_a_variable = |name: &&Ident| {
        ["{", "."].iter().all(|before| {
            text.match_indices(&format!("{before}{name}")).all(|(at, found)| {
                text[at + found.len()..]
                    .starts_with(|next: char| next.is_alphanumeric() || next == '_' || next == '.' && *before == "{")
            })
        })
    };
    shared.iter().filter(is_only_a_variable).fold(function, rename_one)
}

fn rename_one(tokens: TokenStream, name: &Ident) -> TokenStream {
    let rename = |token| match token {
        TokenTree::Ident(ident) if ident == *name => {
            format_ident!("{name}_needs_a_branch_for_each_concurrent_operation", span = ident.span()).into()
        }
        TokenTree::Group(group) => {
            let mut renamed = Group::new(group.delimiter(), rename_one(group.stream(), name));
            renamed.set_span(group.span());
            TokenTree::from(renamed)
        }
        other => other,
    };
    tokens.into_iter().map(rename).collect()
}

/// The expressions in a macro call that are its arguments, as in `join!`, or that follow an `=`, as the futures in `select!` do.
pub(super) fn expressions_in(call: &Macro) -> Vec<Expr> {
    let is_select = call.path.segments.last().is_some_and(|last| last.ident.to_string().starts_with("select"));
    let parse = |input: ParseStream<'_>| {
        let (mut found, mut may_begin) = (Vec::new(), !is_select);
        while !input.is_empty() {
            if std::mem::take(&mut may_begin) && input.fork().parse::<Expr>().is_ok() {
                found.push(input.parse()?);
            } else if input.parse::<Option<Token![=>]>>()?.is_some() {
                let _ = input.parse::<Expr>();
            } else {
                may_begin = input.parse::<TokenTree>()?.to_string() == if is_select { "=" } else { "," };
            }
        }
        Ok(found)
    };
    parse.parse2(call.tokens.clone()).unwrap_or_default()
}

/// The variable in an argument such as `cx`, `&mut cx` or `&mut *cx`.
pub(super) fn context_of(argument: &Expr) -> Option<&Ident> {
    match argument {
        Expr::Reference(reference) if reference.mutability.is_some() => context_of(&reference.expr),
        Expr::Unary(unary) => context_of(&unary.expr),
        Expr::Path(path) => path.path.get_ident(),
        _ => None,
    }
}

struct Checker {
    /// The workflow's context, and the variables that hold its branches.
    contexts: Vec<Ident>,
    shared: Vec<Ident>,
}

impl Checker {
    /// The context that this future is given.
    fn context_in<'e>(&self, future: &'e Expr) -> Option<&'e Ident> {
        const OPERATIONS: [&str; 7] = ["sleep", "sleep_until", "receive", "accept", "signal", "fan_out", "try_fan_out"];
        let found = match future {
            Expr::Call(call) => context_of(call.args.first()?),
            Expr::MethodCall(call) if OPERATIONS.iter().any(|name| call.method == name) => context_of(&call.receiver),
            Expr::MethodCall(call) => self.context_in(&call.receiver),
            _ => None,
        };
        found.filter(|name| self.contexts.contains(name))
    }

    fn check_futures<'e>(&mut self, combinator: &Ident, futures: impl IntoIterator<Item = &'e Expr>) {
        let name = combinator.to_string();
        if !["join", "select", "select_biased"]
            .contains(&name.trim_start_matches("try_").trim_end_matches(char::is_numeric))
        {
            return;
        }
        let used: Vec<&Ident> = futures.into_iter().filter_map(|future| self.context_in(future)).collect();
        let repeated = used.iter().enumerate().filter(|(place, cx)| used[..*place].contains(cx));
        self.shared.extend(repeated.map(|(_, cx)| (*cx).clone()));
    }
}

impl Visit<'_> for Checker {
    fn visit_item(&mut self, _: &Item) {}

    fn visit_local(&mut self, local: &Local) {
        visit::visit_local(self, local);
        let value = local.init.as_ref().map(|init| &*init.expr);
        if matches!(value, Some(Expr::MethodCall(call)) if call.method == "branch" || call.method == "shielded") {
            self.contexts.extend(name_of(&local.pat).cloned());
        }
    }

    fn visit_expr_call(&mut self, call: &ExprCall) {
        visit::visit_expr_call(self, call);
        if let Expr::Path(callee) = &*call.func
            && let Some(last) = callee.path.segments.last()
        {
            self.check_futures(&last.ident, &call.args);
        }
    }

    fn visit_macro(&mut self, call: &Macro) {
        if let Some(last) = call.path.segments.last() {
            self.check_futures(&last.ident, &expressions_in(call));
        }
    }
}

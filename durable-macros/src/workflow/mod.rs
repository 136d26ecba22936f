//! `#[workflow]`.
//!
//! The function stays as it is, except that its inline steps are expanded. An enum of the same name implements
//! `Workflow`, and has `start` and the other associated functions.

mod calls;
mod concurrency;
mod determinism;
mod expand;
mod input;

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::spanned::Spanned;
use syn::{Expr, Ident, ItemFn, LitStr};

use crate::enclosure::enclosure;
use crate::function::{self, Parsed, mentions, name_of, reference};
use crate::mistakes::Mistakes;
use crate::options::{self, Options};
use crate::step::inline;
use expand::{Role, Workflow};
use input::Input;

const KEYS: [&str; 7] = ["name", "retired", "strict", "keep_history", "declare", "implements", "crate"];

pub(crate) fn attribute(options: TokenStream, item: TokenStream) -> TokenStream {
    let mut mistakes = Mistakes::default();
    let Parsed { mut function, has_body } = match function::parse(item, "workflow", &mut mistakes) {
        Ok(parsed) => parsed,
        Err(item) => return item,
    };
    if function.sig.receiver().is_some() || enclosure().is_some() {
        let message = "a workflow cannot be in an `impl` block or a trait: make it a free function, and give steps what they share \
                       as `#[state]`";
        mistakes.add(&function.sig.ident, message);
        return function::left_alone(function, &mistakes);
    }
    let mut options = Options::new(options::entries(options, &mut mistakes), &KEYS, &mut mistakes);
    let (library, retired, role) = (options.library(), retired(&mut options), role(&mut options, &function, has_body));
    let (is_strict, keeps_history) = (options.flag("strict"), options.flag("keep_history"));
    let Some(name) = options.name(Some(&function.sig.ident)) else { return mistakes.into_token_stream() };

    let cx = context(&mut function, &mut mistakes);
    let parameters = function::parameters(&mut function).skip(usize::from(cx.is_some()));
    let input = Input::read(parameters, matches!(role, Role::Implementation(_)), &mut mistakes);
    let value_type =
        mistakes.catch(function::value_type(&function, &library, "workflow")).unwrap_or_else(|| quote!(()));
    let (mut calls, mut step_names, mut shared) = (quote!(&[]), Vec::new(), Vec::new());
    if let Some(cx) = &cx {
        determinism::check(&mut function.block, cx, &mut mistakes);
        calls = calls::call_sites(&function.block, cx, &library);
        shared = concurrency::shared_contexts(&function.block, cx);
        step_names = inline::expand(&mut function.block, cx, &library, &mut mistakes);
    }
    if let Some(generic) = function.sig.generics.params.iter().find(|p| !matches!(p, syn::GenericParam::Lifetime(_))) {
        mistakes.add(generic, "a workflow cannot be generic: its name must stand for one input type");
        return quote!(#mistakes #function);
    }

    let kept = (!matches!(role, Role::Declaration)).then(|| quote!(#[allow(clippy::unused_async)] #function));
    let kept = kept.map(|function| concurrency::rename(function, &shared));
    let (function, library) = (&function, &library);
    let workflow = Workflow {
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
    };
    let expansion = workflow.expand(mistakes.is_empty());
    quote!(#mistakes #kept #expansion)
}

/// Reads `declare` and `implements`, and refuses what belongs to the workflow's other part.
fn role(options: &mut Options<'_>, function: &ItemFn, has_body: bool) -> Role {
    let path = |value: &Expr| if let Expr::Path(path) = value { Some(path.path.clone()) } else { None };
    let (is_declaration, declared) = (options.flag("declare"), options.value("implements", "api::checkout", path));
    if is_declaration {
        for key in ["implements", "retired", "strict", "keep_history"] {
            options.refuse(key, "belongs on the function that implements this declaration");
        }
        if has_body {
            options.refuse(
                "declare",
                "is for a function without a body: end the signature with `;`, or remove the option",
            );
        }
        return Role::Declaration;
    }
    if !has_body {
        let message =
            "a workflow needs a body: write one or, if it is implemented elsewhere, use `#[workflow(declare)]`";
        options.mistakes.add(&function.sig.ident, message);
    }
    let Some(declared) = declared else { return Role::Whole };
    options.refuse("name", "belongs on the declaration");
    Role::Implementation(declared)
}

fn retired(options: &mut Options<'_>) -> Vec<LitStr> {
    let names = options.value("retired", "[\"old_step\"]", |value| match value {
        Expr::Array(array) => array.elems.iter().map(options::string).collect::<Option<Vec<_>>>(),
        _ => None,
    });
    for name in names.iter().flatten() {
        options.mistakes.catch(options::check_name(name));
    }
    names.unwrap_or_default()
}

/// The name of the first parameter, if that is the context.
fn context(function: &mut ItemFn, mistakes: &mut Mistakes) -> Option<Ident> {
    const MESSAGE: &str = "a workflow's first parameter is its context: `cx: &mut durable::Ctx<'_>`";
    let ident = function.sig.ident.clone();
    let Some(first) = function::parameters(function).next() else {
        mistakes.add(ident, MESSAGE);
        return None;
    };
    if reference(&first.ty).is_none_or(|reference| reference.mutability.is_none()) {
        mistakes.add(&first, MESSAGE);
        if !mentions(&first.ty, "Ctx") {
            return None;
        }
    }
    Some(name_of(&first.pat).cloned().unwrap_or_else(|| Ident::new("cx", first.pat.span())))
}

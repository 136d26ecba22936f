//! Steps written on a `let` in a workflow's body.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::visit_mut::{self, VisitMut};
use syn::{Attribute, Block, Expr, Ident, Item, LitStr, Local, Macro, Pat, Path, Stmt};

use super::Kind;
use super::expand::Call;
use super::policy::Policy;
use super::supplies::Supplies;
use crate::blocks::{self, BlockVisitor};
use crate::function::{last_segment, mentions, name_of, private};
use crate::mistakes::Mistakes;
use crate::options::{self, Entry, Options};

/// Expands the inline steps in a workflow's body, and returns their names.
pub(crate) fn expand(body: &mut Block, cx: &Ident, library: &Path, mistakes: &mut Mistakes) -> Vec<LitStr> {
    let mut expander = Expander { cx, library, mistakes, names: Vec::new() };
    expander.visit_block_mut(body);
    expander.names
}

struct Expander<'a> {
    cx: &'a Ident,
    library: &'a Path,
    mistakes: &'a mut Mistakes,
    names: Vec<LitStr>,
}

fn kind_of(attribute: &Attribute) -> Option<Kind> {
    match attribute.path().segments.last()?.ident.to_string().as_str() {
        "step" => Some(Kind::Plain),
        "tx_step" => Some(Kind::Tx),
        _ => None,
    }
}

pub(crate) fn is_step(statement: &Local) -> bool {
    statement.attrs.iter().any(|attribute| kind_of(attribute).is_some())
}

/// What stands for an inline step's function in the library's `CallSite` and `StepSite`. It is known before the step's options are read.
pub(crate) fn site_name(statement: &Local) -> String {
    let pattern = &statement.pat;
    format!("let {}", name_of(pattern).map_or_else(|| pattern.to_token_stream().to_string(), Ident::to_string))
}

impl VisitMut for Expander<'_> {
    /// Nested items are skipped, since a nested function has a context of its own, or none.
    fn visit_item_mut(&mut self, _: &mut Item) {}

    fn visit_block_mut(&mut self, block: &mut Block) {
        visit_mut::visit_block_mut(self, block);
        let first_of_block = self.names.len();
        for statement in &mut block.stmts {
            let Stmt::Local(statement) = statement else { continue };
            let Some(name) = self.expand_local(statement) else { continue };
            if self.names[first_of_block..].iter().any(|earlier| earlier.value() == name.value()) {
                let message = format!(
                    "this block has another inline step named `{}`, and only their order would tell them apart: \
                     give one a `name = \"..\"`",
                    name.value()
                );
                self.mistakes.add(&name, message);
            }
            self.names.push(name);
        }
    }

    fn visit_macro_mut(&mut self, call: &mut Macro) {
        if let Some(expanded) = blocks::visit(call.tokens.clone(), self) {
            call.tokens = expanded;
        }
    }
}

impl BlockVisitor for Expander<'_> {
    fn block(&mut self, block: &mut Block) -> bool {
        let before = self.names.len();
        self.visit_block_mut(block);
        self.names.len() > before
    }
}

impl Expander<'_> {
    /// Rewrites the statement if it is a step, and returns its name.
    fn expand_local(&mut self, statement: &mut Local) -> Option<LitStr> {
        let (at, kind) = statement.attrs.iter().enumerate().find_map(|(at, a)| Some((at, kind_of(a)?)))?;
        let attribute = statement.attrs.remove(at);
        let mut entries = options::entries_of(&attribute, self.mistakes);
        let tx = self.take_transaction(kind, &attribute, &mut entries);
        let (supplies, bindings) = self.take_bindings(&mut entries);

        let mut options = Options::new(entries, &Policy::keys(kind), self.mistakes);
        let policy = Policy::read(kind, &mut options);
        options.refuse("batch", "needs a body that takes a slice of calls: make this step a function");
        let name = options.name(name_of(&statement.pat)).unwrap_or_else(|| {
            self.mistakes
                .add(&statement.pat, "this pattern gives the step no name: add `name = \"..\"` to its attribute");
            LitStr::new("unnamed", Span::call_site())
        });
        let registration = (!supplies.states.is_empty()).then(|| {
            let (private, site) = (
                private(self.library, Span::call_site()),
                supplies.site(self.library, &site_name(statement), false, |ty| !mentions(ty, "_")),
            );
            quote! {
                #[#private::linkme::distributed_slice(#private::INLINE_STEPS)]
                #[linkme(crate = #private::linkme)]
                static __DURABLE_STEP: #private::StepSite = #site;
            }
        });
        let Some(init) = &mut statement.init else {
            self.mistakes.add(&statement.pat, "an inline step needs an initialiser, which is its body");
            return None;
        };

        let (library, expr, cx, place) = (self.library, &init.expr, self.cx, init.expr.span());
        let at_expr = private(library, place);
        let [value, given, initialiser] =
            ["value", "given", "initialiser"].map(|name| Ident::new(name, Span::mixed_site().located_at(place)));
        let (value_type, checked) = match &statement.pat {
            Pat::Type(typed) if last_segment(&typed.ty).is_none_or(|last| last.ident != "Result") => {
                let ty = &typed.ty;
                (quote!(#ty), quote_spanned!(place=> #at_expr::initialiser(&#value).declared::<#ty>(#value)))
            }
            other => (
                quote_spanned!(other.span()=> _),
                quote_spanned!(place=> #at_expr::initialiser(&#value).pass(::core::convert::identity(#value))),
            ),
        };
        let checked = match policy.polls() {
            true => quote_spanned!(place=> #at_expr::optional::<#value_type>(#value)),
            false => checked,
        };
        let argument = if kind == Kind::Tx { Supplies::transaction(attribute.span()) } else { quote!(()) };
        let tx = tx.map_or_else(|| quote!(_), Ident::into_token_stream);
        let prelude = quote_spanned! {Span::call_site().located_at(attribute.span())=>
            let #given = #argument;
            let #initialiser = #library::__private::inline_step(&#given, async |#tx| {
                #[allow(unused_imports)]
                use #library::__private::AnyInitialiser as _;
                #bindings
                let #value = #expr;
                ::core::result::Result::Ok(#checked)
            });
        };
        let call = Call {
            library,
            name: &name,
            policy: &policy,
            cx: quote!(#cx.__reborrow()),
            value_type,
            fingerprint: quote!(::core::option::Option::None),
            supplies: &supplies,
            owned: Vec::new(),
            prelude,
            body: quote_spanned!(place=> #initialiser(#given)),
            place,
            is_generic: false,
        };
        let (call, imported) = (call.expand(), attribute.path());
        // The expansion removes the attribute, so it uses the attribute's path to keep the user's import from looking
        // unused.
        *init.expr = Expr::Verbatim(quote_spanned! {attribute.span()=>
            ({
                #[allow(unused_imports)]
                use #imported as _;
                #registration
                #call
            })?
        });
        Some(name)
    }

    /// The `tx` of `#[tx_step(tx)]`.
    fn take_transaction(&mut self, kind: Kind, attribute: &Attribute, entries: &mut Vec<Entry>) -> Option<Ident> {
        if kind == Kind::Plain {
            return None;
        }
        let bare = entries.iter().position(|entry| matches!(entry, Entry::Setting { value: None, .. }));
        if let Some(Entry::Setting { key, .. }) = bare.map(|at| entries.remove(at)) {
            return Some(key);
        }
        self.mistakes.add(attribute, "an inline tx step must name its transaction: write `#[tx_step(tx)]`");
        Some(Ident::new("tx", attribute.span()))
    }

    /// The `let`s for the `#[state]`, `#[context]` and `#[attempt]` parameters in the attribute.
    fn take_bindings(&mut self, entries: &mut Vec<Entry>) -> (Supplies, TokenStream) {
        let (mut supplies, mut bindings) = (Supplies::default(), TokenStream::new());
        for entry in entries.extract_if(.., |entry| matches!(entry, Entry::Binding { .. })) {
            let Entry::Binding { marker, name, ty } = entry else { continue };
            let value = match &ty {
                Some(ty) if marker.path().is_ident("state") => supplies.state(Some(&name), ty, self.mistakes),
                Some(ty) if marker.path().is_ident("context") => supplies.context(ty, self.mistakes),
                _ if marker.path().is_ident("attempt") => supplies.attempt(name.span()),
                _ => {
                    self.mistakes
                        .add(marker, "expected `#[state] name: &Type`, `#[context] name: &Type` or `#[attempt] name`");
                    quote!(::core::unreachable!())
                }
            };
            let ty = ty.iter();
            bindings.extend(quote!(let #name #(: #ty)* = #value;));
        }
        (supplies, bindings)
    }
}

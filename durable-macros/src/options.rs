//! Parses the options inside an attribute's parentheses.

use std::time::Duration;

use proc_macro2::TokenStream;
use syn::ext::IdentExt;
use syn::parse::{Parse, ParseStream, Parser};
use syn::punctuated::Punctuated;
use syn::{Attribute, Expr, ExprLit, Ident, Lit, LitStr, Path, Token, Type, parse_quote};

use crate::mistakes::Mistakes;

#[allow(clippy::large_enum_variant, reason = "an attribute has a handful")]
pub(crate) enum Entry {
    /// `retries = 3`, or a bare `default`. A bare `"charge"` is read as `name = "charge"`.
    Setting { key: Ident, value: Option<Expr> },
    /// `#[state] gateway: &Gateway`.
    Binding { marker: Attribute, name: Ident, ty: Option<Type> },
}

impl Parse for Entry {
    fn parse(input: ParseStream<'_>) -> syn::Result<Self> {
        if input.peek(LitStr) {
            return Ok(Self::Setting { key: Ident::new("name", input.span()), value: Some(input.parse()?) });
        }
        let marker = input.call(Attribute::parse_outer)?.pop();
        let key = input.call(Ident::parse_any)?;
        Ok(match marker {
            Some(marker) => {
                let ty = input.parse::<Option<Token![:]>>()?.map(|_| input.parse()).transpose()?;
                Self::Binding { marker, name: key, ty }
            }
            None => {
                Self::Setting { key, value: input.parse::<Option<Token![=]>>()?.map(|_| input.parse()).transpose()? }
            }
        })
    }
}

pub(crate) fn entries(tokens: TokenStream, mistakes: &mut Mistakes) -> Vec<Entry> {
    mistakes.catch(Punctuated::<Entry, Token![,]>::parse_terminated.parse2(tokens)).into_iter().flatten().collect()
}

/// The entries of a helper attribute, such as `#[input(..)]`, which is not a macro itself.
pub(crate) fn entries_of(attribute: &Attribute, mistakes: &mut Mistakes) -> Vec<Entry> {
    if matches!(attribute.meta, syn::Meta::Path(_)) {
        return Vec::new();
    }
    let list = mistakes.catch(attribute.meta.require_list());
    list.map(|list| entries(list.tokens.clone(), mistakes)).unwrap_or_default()
}

/// Settings whose keys are known, each given once.
pub(crate) struct Options<'m> {
    settings: Vec<(Ident, Option<Expr>)>,
    pub mistakes: &'m mut Mistakes,
}

impl<'m> Options<'m> {
    pub fn new(entries: Vec<Entry>, known: &[&str], mistakes: &'m mut Mistakes) -> Self {
        let mut settings: Vec<(Ident, Option<Expr>)> = Vec::new();
        for entry in entries {
            match entry {
                Entry::Binding { marker, .. } => {
                    mistakes.add(marker, "only an inline step takes parameters in its attribute");
                }
                Entry::Setting { key, .. } if settings.iter().any(|(earlier, _)| *earlier == key) => {
                    mistakes.add(&key, format!("`{key}` is given twice"));
                }
                Entry::Setting { key, value } if known.iter().any(|known| key == known) => settings.push((key, value)),
                Entry::Setting { key, .. } => mistakes.add(&key, unknown("option", &key.to_string(), known)),
            }
        }
        Self { settings, mistakes }
    }

    /// The key, if it is there, with or without a value.
    pub fn entry(&self, key: &str) -> Option<(Ident, Option<Expr>)> {
        self.settings.iter().find(|(given, _)| given == key).cloned()
    }

    /// The key's value, converted by `read`. If the key has no value or `read` refuses it, this reports a mistake that
    /// shows `example`.
    pub fn value<T>(&mut self, key: &str, example: &str, read: impl FnOnce(&Expr) -> Option<T>) -> Option<T> {
        let (key, value) = self.entry(key)?;
        let read = value.as_ref().map(ungrouped).and_then(read);
        let message = format!("expected a value such as `{key} = {example}`");
        match (&read, value) {
            (Some(_), _) => {}
            (None, Some(value)) => self.mistakes.add(value, message),
            (None, None) => self.mistakes.add(key, message),
        }
        read
    }

    /// The key's value, if that is an expression to be evaluated and not a literal.
    pub fn expression(&self, key: &str) -> Option<Expr> {
        fn is_literal(expr: &Expr) -> bool {
            match ungrouped(expr) {
                Expr::Unary(unary) => is_literal(&unary.expr),
                Expr::Range(range) => range.start.iter().chain(&range.end).any(|end| is_literal(end)),
                other => matches!(other, Expr::Lit(_)),
            }
        }
        self.entry(key)?.1.filter(|value| !is_literal(value))
    }

    /// Like [`string`](Self::string), but it leaves an [`expression`](Self::expression) alone.
    pub fn literal(&mut self, key: &str, example: &str) -> Option<LitStr> {
        self.expression(key).is_none().then(|| self.string(key, example)).flatten()
    }

    /// Reports the key, if it is there.
    pub fn refuse(&mut self, key: &str, why: &str) {
        if let Some((key, _)) = self.entry(key) {
            self.mistakes.add(&key, format!("`{key}` {why}"));
        }
    }

    /// Whether this key, which takes no value, is there.
    pub fn flag(&mut self, key: &str) -> bool {
        let Some((key, value)) = self.entry(key) else { return false };
        if let Some(value) = value {
            self.mistakes.add(value, format!("`{key}` takes no value: write it alone"));
        }
        true
    }

    pub fn string(&mut self, key: &str, example: &str) -> Option<LitStr> {
        self.value(key, &format!("{example:?}"), string)
    }

    /// The path to the library: `crate = path`, or `::durable`.
    pub fn library(&mut self) -> Path {
        let path = |value: &Expr| match value {
            Expr::Path(path) => Some(path.path.clone()),
            other => string(other)?.parse().ok(),
        };
        self.value("crate", "::durable", path).unwrap_or_else(|| parse_quote!(::durable))
    }

    /// The stored name: `name = ".."`, or else that of the function or variable.
    pub fn name(&mut self, default: Option<&Ident>) -> Option<LitStr> {
        let name = match self.entry("name") {
            Some(_) => self.string("name", "charge"),
            None => None,
        };
        let name = name.or_else(|| default.map(|ident| LitStr::new(&ident.unraw().to_string(), ident.span())))?;
        self.mistakes.catch(check_name(&name));
        Some(name)
    }
}

/// Sees through the invisible group around a `macro_rules!` fragment.
fn ungrouped(expr: &Expr) -> &Expr {
    match expr {
        Expr::Group(group) => ungrouped(&group.expr),
        other => other,
    }
}

pub(crate) fn string(expr: &Expr) -> Option<LitStr> {
    match ungrouped(expr) {
        Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) => Some(text.clone()),
        _ => None,
    }
}

pub(crate) fn unknown(what: &str, given: &str, known: &[&str]) -> String {
    let scored = known.iter().map(|known| (strsim::jaro_winkler(given, known), known));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((likeness, nearest)) if likeness > 0.75 => format!("unknown {what} `{given}`; did you mean `{nearest}`?"),
        _ => format!("unknown {what} `{given}`; expected one of `{}`", known.join("`, `")),
    }
}

/// Keys are built from names with `/`, `#`, `%` and `@`, so a name must be free of them.
pub(crate) fn check_name(name: &LitStr) -> syn::Result<()> {
    let text = name.value();
    let forbidden = |c: &char| {
        if c.is_ascii() { !c.is_alphanumeric() && !"_-.:".contains(*c) } else { c.is_whitespace() || c.is_control() }
    };
    let problem = match text.chars().find(forbidden) {
        Some(c) => format!("a name cannot hold {c:?}: use letters, digits, `_`, `-`, `.` and `:`"),
        None if text.is_empty() || text.len() > 128 => "a name must have 1 to 128 bytes".to_owned(),
        None => return Ok(()),
    };
    Err(syn::Error::new(name.span(), problem))
}

/// `text`, which is all or part of `literal`, as a duration.
pub(crate) fn duration(text: &str, literal: &LitStr) -> syn::Result<Duration> {
    const CENTURY: Duration = Duration::from_secs(100 * 366 * 86_400);
    // humantime panics on a sum that only just overflows. A macro always unwinds, and the compiler hides its panics.
    let parsed = std::panic::catch_unwind(|| humantime::parse_duration(text.trim())).unwrap_or(Ok(Duration::MAX));
    let problem = match parsed {
        Ok(duration) if duration.is_zero() => "a duration must be more than zero".to_owned(),
        Ok(duration) if duration > CENTURY => "a duration must be at most 100 years".to_owned(),
        Ok(duration) => return Ok(duration),
        Err(_) => {
            format!("{text:?} is not a duration: write a number and a unit, as in \"250ms\", \"20s\" or \"1h 30m\"")
        }
    };
    Err(syn::Error::new(literal.span(), problem))
}

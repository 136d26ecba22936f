//! A step's options.

use std::time::Duration;

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Expr, ExprLit, Ident, Lit, LitStr, Path};

use super::Kind;
use crate::function::private;
use crate::options::{self, Options};

pub(super) struct Policy {
    pub kind: Kind,
    retries: u32,
    backoff: (Duration, Duration),
    poll: Option<(Duration, Duration)>,
    timeout: Option<Duration>,
    isolation: &'static str,
    late: &'static str,
    pub retry_if: Option<Expr>,
    rate_limit: Option<LitStr>,
    limit_key: Option<Expr>,
}

const ISOLATION_LEVELS: [(&str, &str); 3] =
    [("read committed", "ReadCommitted"), ("repeatable read", "RepeatableRead"), ("serializable", "Serializable")];

impl Policy {
    pub fn keys(kind: Kind) -> Vec<&'static str> {
        let mut keys =
            vec!["name", "retries", "backoff", "timeout", "retry_if", "rate_limit", "limit_key", "late", "poll"];
        keys.extend((kind == Kind::Tx).then_some("isolation"));
        keys
    }

    pub fn read(kind: Kind, options: &mut Options<'_>) -> Self {
        let retries = options.value("retries", "5", |value| match value {
            Expr::Lit(ExprLit { lit: Lit::Int(count), .. }) => count.base10_parse::<i32>().ok()?.try_into().ok(),
            _ => None,
        });
        let backoff = options.string("backoff", "1s..1m").and_then(|text| options.mistakes.catch(range(&text)));
        let poll = options.string("poll", "5s..1m").and_then(|text| options.mistakes.catch(range(&text)));
        // A step polls even if its interval is a mistake, so that its callers still get the type that they expect.
        let poll = options.entry("poll").map(|_| poll.unwrap_or_default());
        let timeout = options.string("timeout", "20s");
        let timeout = timeout.and_then(|text| options.mistakes.catch(options::duration(&text.value(), &text)));
        let isolation = options.string("isolation", "serializable");
        let isolation = isolation.and_then(|text| options.mistakes.catch(isolation_level(&text)));
        let late = options.string("late", "skip").and_then(|text| options.mistakes.catch(late(&text)));
        let retry_if = options.value("retry_if", "is_transient", |value| Some(value.clone()));
        if options.entry("retries").is_none() && options.mistakes.is_empty() {
            for (key, _) in ["backoff", "retry_if"].map(|key| options.entry(key)).into_iter().flatten() {
                options.mistakes.add(&key, format!("`{key}` does nothing without retries: add `retries = 5`, say"));
            }
        }
        let rate_limit = options.string("rate_limit", "mail");
        options.mistakes.catch(rate_limit.iter().try_for_each(options::check_name));
        let limit_key = options.value("limit_key", "order.tenant", |value| Some(value.clone()));
        if let (None, Some((key, _))) = (options.entry("rate_limit"), options.entry("limit_key"))
            && options.mistakes.is_empty()
        {
            options.mistakes.add(&key, "`limit_key` does nothing without a limit: add `rate_limit = \"mail\"`, say");
        }
        Self {
            kind,
            retries: retries.unwrap_or(0),
            backoff: backoff.unwrap_or((Duration::from_secs(1), Duration::from_secs(60))),
            poll,
            timeout,
            isolation: isolation.unwrap_or(ISOLATION_LEVELS[0].1),
            late: late.unwrap_or("Unsaid"),
            retry_if,
            rate_limit,
            limit_key,
        }
    }

    /// An expression of type `Option<String>`.
    pub fn limit_key(&self, library: &Path) -> TokenStream {
        option(self.limit_key.as_ref().map(|key| {
            let private = private(library, key.span());
            quote_spanned!(key.span()=> #private::limit_key(&(#key)))
        }))
    }

    /// The library's function that makes a call of the step.
    pub fn caller(&self) -> &'static str {
        if self.late == "Skip" { "call_or_skip" } else { "call" }
    }

    pub fn polls(&self) -> bool {
        self.poll.is_some()
    }

    /// Whether one call can run the body more than once.
    pub fn repeats(&self) -> bool {
        self.retries > 0 || self.polls() || self.kind == Kind::Tx
    }

    /// An expression of type `&'static StepSpec`.
    pub fn spec(&self, library: &Path, name: &LitStr) -> TokenStream {
        let duration = |duration: Duration| {
            let (seconds, nanoseconds) = (duration.as_secs(), duration.subsec_nanos());
            quote!(::core::time::Duration::new(#seconds, #nanoseconds))
        };
        let range = |(shortest, longest)| {
            let (shortest, longest) = (duration(shortest), duration(longest));
            quote!((#shortest, #longest))
        };
        let (retries, backoff, poll) = (self.retries, range(self.backoff), option(self.poll.map(range)));
        let (timeout, rate_limit) = (option(self.timeout.map(duration)), option(self.rate_limit.as_ref()));
        let [level, late] = [self.isolation, self.late].map(|variant| Ident::new(variant, Span::call_site()));
        let isolation = option((self.kind == Kind::Tx).then(|| quote!(#library::__private::Isolation::#level)));
        quote! {
            &const {
                #library::__private::StepSpec {
                    name: #name,
                    retries: #retries,
                    backoff: #backoff,
                    poll: #poll,
                    timeout: #timeout,
                    rate_limit: #rate_limit,
                    isolation: #isolation,
                    late: #library::__private::Late::#late,
                }
            }
        }
    }
}

fn option(value: Option<impl ToTokens>) -> TokenStream {
    match value {
        Some(value) => quote!(::core::option::Option::Some(#value)),
        None => quote!(::core::option::Option::None),
    }
}

/// The shortest and the longest wait, from `"1s..1m"` or from one duration.
fn range(literal: &LitStr) -> syn::Result<(Duration, Duration)> {
    let text = literal.value();
    let (shortest, longest) = text.split_once("..").unwrap_or((&text, &text));
    let range = (options::duration(shortest, literal)?, options::duration(longest, literal)?);
    if range.0 > range.1 {
        return Err(syn::Error::new(
            literal.span(),
            format!("the shorter wait comes first: \"{longest}..{shortest}\""),
        ));
    }
    Ok(range)
}

fn late(literal: &LitStr) -> syn::Result<&'static str> {
    match literal.value().as_str() {
        "skip" => Ok("Skip"),
        "run" => Ok("Run"),
        _ => Err(syn::Error::new(
            literal.span(),
            "write `late = \"skip\"` if runs that are past this step must not run it, or `late = \"run\"` if they must catch up",
        )),
    }
}

fn isolation_level(literal: &LitStr) -> syn::Result<&'static str> {
    let text = literal.value().to_lowercase().replace(['_', '-'], " ");
    let variant = ISOLATION_LEVELS.iter().find(|(level, _)| *level == text).map(|(_, variant)| *variant);
    variant.ok_or_else(|| {
        let levels = ISOLATION_LEVELS.map(|(level, _)| level);
        syn::Error::new(literal.span(), options::unknown("isolation level", &literal.value(), &levels))
    })
}

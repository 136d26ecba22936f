//! A step's options.

use std::time::Duration;

use proc_macro2::{Group, Span, TokenStream, TokenTree};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Expr, ExprLit, Ident, Lit, LitStr, Path};

use super::Kind;
use super::supplies::State;
use crate::function::{local, mentions, private};
use crate::options::{self, Options};

pub(super) struct Policy {
    pub kind: Kind,
    retries: u32,
    backoff: (Duration, Duration),
    poll: Option<(Duration, Duration)>,
    timeout: Option<Duration>,
    heartbeat: Option<Duration>,
    at_most_once: bool,
    /// An expression of type `usize`.
    batch: Option<TokenStream>,
    /// The options among those above that are given as expressions, to be evaluated at each call.
    computed: Vec<(&'static str, Expr)>,
    isolation: &'static str,
    late: &'static str,
    pub retry_if: Option<Expr>,
    rate_limit: Option<TokenStream>,
    limit_key: Option<Expr>,
}

const DEFAULT_WAITS: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));

const ISOLATION_LEVELS: [(&str, &str); 3] =
    [("read committed", "ReadCommitted"), ("repeatable read", "RepeatableRead"), ("serializable", "Serializable")];

impl Policy {
    pub fn keys(kind: Kind) -> Vec<&'static str> {
        let common = ["name", "retries", "backoff", "timeout", "retry_if", "rate_limit", "limit_key", "late", "poll"];
        let own = ["heartbeat", "at_most_once", "batch"].into_iter().chain((kind == Kind::Tx).then_some("isolation"));
        common.into_iter().chain(own).collect()
    }

    pub fn read(kind: Kind, options: &mut Options<'_>) -> Self {
        let computed =
            ["retries", "backoff", "poll", "timeout", "heartbeat"].map(|key| Some((key, options.expression(key)?)));
        let retries = options.expression("retries").is_none().then(|| options.value("retries", "5", count)).flatten();
        let backoff = options.literal("backoff", "1s..1m").and_then(|text| options.mistakes.catch(range(&text)));
        let poll = options.literal("poll", "5s..1m").and_then(|text| options.mistakes.catch(range(&text)));
        // A step polls even if its interval is a mistake, so that its callers still get the type that they expect.
        let poll = options.entry("poll").map(|_| poll.unwrap_or(DEFAULT_WAITS));
        let [timeout, heartbeat] = ["timeout", "heartbeat"].map(|key| {
            options.literal(key, "20s").and_then(|text| options.mistakes.catch(options::duration(&text.value(), &text)))
        });
        let at_most_once = options.flag("at_most_once");
        let size =
            |value: &Expr| count(value).filter(|size| (1..=10_000).contains(size)).map(|size| quote!(#size as usize));
        let batch =
            options.expression("batch").map(Expr::into_token_stream).or_else(|| options.value("batch", "256", size));
        // A step is batched even if its size is a mistake, so that its callers still pass what they expect to.
        let batch = options.entry("batch").map(|_| batch.unwrap_or(quote!(1)));
        if batch.is_some() {
            for key in ["poll", "heartbeat", "at_most_once"] {
                options.refuse(key, "cannot go with `batch`: remove one");
            }
        } else if kind == Kind::Tx {
            options.refuse("at_most_once", "is for a `#[step]`: a tx step commits exactly once without it");
            options.refuse(
                "heartbeat",
                "is for a `#[step]`, since a rollback would not take a heartbeat back: use `timeout`",
            );
        } else if poll.is_some() {
            options.refuse("at_most_once", "cannot go with `poll`, which runs the step again and again: remove one");
        }
        let isolation = options.string("isolation", "serializable");
        let isolation = isolation.and_then(|text| options.mistakes.catch(isolation_level(&text)));
        let late = options.string("late", "skip").and_then(|text| options.mistakes.catch(late(&text)));
        let retry_if = options.value("retry_if", "is_transient", |value| Some(value.clone()));
        if options.entry("retries").is_none() && options.mistakes.is_empty() {
            for (key, _) in ["backoff", "retry_if"].map(|key| options.entry(key)).into_iter().flatten() {
                options.mistakes.add(&key, format!("`{key}` does nothing without retries: add `retries = 5`, say"));
            }
        }
        let rate_limit = options.literal("rate_limit", "mail");
        options.mistakes.catch(rate_limit.iter().try_for_each(options::check_name));
        let constant = options.expression("rate_limit").map(Expr::into_token_stream);
        let rate_limit = rate_limit.map(LitStr::into_token_stream).or(constant);
        let limit_key = options.value("limit_key", "order.tenant", |value| Some(value.clone()));
        if let (None, Some((key, _))) = (options.entry("rate_limit"), options.entry("limit_key"))
            && options.mistakes.is_empty()
        {
            options.mistakes.add(&key, "`limit_key` does nothing without a limit: add `rate_limit = \"mail\"`, say");
        }
        Self {
            kind,
            retries: retries.unwrap_or(0),
            backoff: backoff.unwrap_or(DEFAULT_WAITS),
            poll,
            timeout,
            heartbeat,
            at_most_once,
            batch,
            computed: computed.into_iter().flatten().collect(),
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

    /// An expression of type `Option<StepOptions>`, for the options that are computed. They may use the step's `states`. If one of those
    /// is missing, the step's body cannot run, so such an option is left out.
    pub fn computed(&self, library: &Path, cx: &TokenStream, states: &[State]) -> TokenStream {
        let options = local("options");
        let each = self.computed.iter().map(|(key, value)| {
            let private = private(library, value.span());
            let (method, argument) = match *key {
                "retries" => ("retries".to_owned(), quote_spanned!(value.span()=> #private::retries(#value))),
                "poll" | "heartbeat" => (format!("__{key}"), quote_spanned!(value.span()=> &(#value))),
                _ => (key.to_string(), quote_spanned!(value.span()=> &(#value))),
            };
            let method = Ident::new(&method, value.span());
            let used = states.iter().filter_map(|state| Some((state.name.as_ref()?, &state.ty)));
            used.filter(|(name, _)| mentions(value, &name.to_string())).fold(
                quote!(#options = #options.#method(#argument);),
                |inner, (name, ty)| {
                    let (name, inner) =
                        if name == "self" { (local("this"), rename_self(inner)) } else { (name.clone(), inner) };
                    quote! {
                        #[allow(unused_variables)]
                        if let ::core::option::Option::Some(#name) = #cx.__states().get::<#ty>() { #inner }
                    }
                },
            )
        });
        let all = quote!({ let mut #options = #library::StepOptions::new(); #(#each)* #options });
        option((!self.computed.is_empty()).then_some(all))
    }

    /// The library's function that makes a call of the step.
    pub fn caller(&self, prefix: &str) -> Ident {
        Ident::new(&format!("{prefix}{}", if self.late == "Skip" { "_or_skip" } else { "" }), Span::call_site())
    }

    pub fn is_batched(&self) -> bool {
        self.batch.is_some()
    }

    pub fn polls(&self) -> bool {
        self.poll.is_some()
    }

    /// Whether the annotation lets one call run the body more than once.
    pub fn repeats(&self) -> bool {
        self.retries > 0
            || self.computed.iter().any(|(key, _)| *key == "retries")
            || self.polls()
            || self.kind == Kind::Tx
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
        let (heartbeat, at_most_once) = (option(self.heartbeat.map(duration)), self.at_most_once);
        let batch = option(self.batch.as_ref());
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
                    heartbeat: #heartbeat,
                    at_most_once: #at_most_once,
                    batch: #batch,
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

/// `self` cannot be bound by a `let`, so an option that uses it is given a variable in its place.
fn rename_self(tokens: TokenStream) -> TokenStream {
    let rename = |token| match token {
        TokenTree::Ident(ident) if ident == "self" => local("this").into(),
        TokenTree::Group(group) => TokenTree::from(Group::new(group.delimiter(), rename_self(group.stream()))),
        other => other,
    };
    tokens.into_iter().map(rename).collect()
}

fn count(value: &Expr) -> Option<u32> {
    match value {
        Expr::Lit(ExprLit { lit: Lit::Int(count), .. }) => count.base10_parse::<i32>().ok()?.try_into().ok(),
        _ => None,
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

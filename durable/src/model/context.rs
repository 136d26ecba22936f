//! A run's context, which is stored as one more key of its input.
//!
//! So it goes wherever the input goes: through every kind of start, a schedule, a fork and an export. A worker of format 1 refuses the
//! unknown key, and so cannot run a step without its context.

use std::any::type_name;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::value::RawValue;

use super::Stall;
use crate::round_trip::{self, Refusal, RoundTrip};

const KEY: &str = "@run_context";
/// Every descendant of the run gets a copy.
const LARGEST: usize = 16 << 10;

pub(crate) fn encode<C: RoundTrip>(context: &C) -> Result<String, Refusal> {
    round_trip::encode(context, LARGEST)
}

pub(crate) fn decode<C: RoundTrip>(json: &str) -> Result<C, Stall> {
    round_trip::decode(json).map_err(|why| {
        Stall::mismatch(&format!(
            "the run's context does not decode as `{}`: {why}. Make the type accept it",
            type_name::<C>()
        ))
    })
}

/// The stored input for these parameters, which are a JSON object, and this context.
pub(crate) fn join(parameters: String, context: Option<&str>) -> String {
    match (context, parameters.strip_prefix('{')) {
        (Some(context), Some("}")) => format!(r#"{{"{KEY}": {context}}}"#),
        (Some(context), Some(members)) => format!(r#"{{"{KEY}": {context}, {members}"#),
        _ => parameters,
    }
}

/// The parameters and the context in a stored input.
pub(crate) fn split(input: String) -> (String, Option<Arc<str>>) {
    let parts = || {
        let mut members: BTreeMap<String, &RawValue> = serde_json::from_str(&input).ok()?;
        let context = members.remove(KEY)?;
        Some((serde_json::to_string(&members).ok()?, Some(context.get().into())))
    };
    input.contains(KEY).then(parts).flatten().unwrap_or((input, None))
}

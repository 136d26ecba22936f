//! Making up a value of a stored type, from its shape.

use serde_json::{Map, Value, json};

use super::RoundTrip;
use super::stored_shape::{Shapes, StoredShape};

/// How many named types deep a sample goes. Below half of this its lists are empty, so that a recursive type ends.
const DEPTH: u32 = 8;

/// JSON that probably decodes as `T`.
pub(crate) fn sample<T: RoundTrip>() -> Option<String> {
    let mut types = Shapes::default();
    let shape = T::__describe(&mut types);
    of(&types, &shape, DEPTH).map(|value| value.to_string())
}

fn of(types: &Shapes, shape: &StoredShape, depth: u32) -> Option<Value> {
    let part = |shape| of(types, shape, depth);
    Some(match shape {
        StoredShape::Leaf(name) => leaf(name),
        StoredShape::Unchecked(_) | StoredShape::Secret(_) => return None,
        StoredShape::Named(name) => of(types, types.0.get(name)?, depth.checked_sub(1)?)?,
        StoredShape::Option(_) => Value::Null,
        StoredShape::List(item) => Value::from_iter((depth > DEPTH / 2).then(|| part(item)).flatten()),
        StoredShape::Tuple(parts) => parts.iter().map(part).collect::<Option<_>>()?,
        StoredShape::Map(..) => json!({}),
        StoredShape::Verbatim(inner) => part(inner)?.to_string().into(),
        StoredShape::Struct { fields, flattened, .. } => {
            let mut object = Map::new();
            for (name, field) in fields.iter().filter(|(_, field)| !field.has_default) {
                object.insert(name.clone(), part(&field.shape)?);
            }
            object.extend(flattened.iter().filter_map(|shape| part(shape)?.as_object().cloned()).flatten());
            object.into()
        }
        StoredShape::Enum { variants, tagging, .. } => {
            let (name, content) = variants.iter().find_map(|(name, variant)| Some((name, part(&variant.shape)?)))?;
            match &tagging[..] {
                [] => json!({ name: content }),
                [tag] => Value::from_iter(
                    content.as_object().cloned().into_iter().flatten().chain([(tag.clone(), json!(name))]),
                ),
                [tag, content_key, ..] => json!({ tag: name, content_key: content }),
            }
        }
    })
}

fn leaf(name: &str) -> Value {
    match name {
        "()" | "serde_json::Value" => Value::Null,
        "bool" => json!(true),
        "String" | "Box<str>" | "PathBuf" | "Box<Path>" | "char" | "rust_decimal::Decimal" => json!("1"),
        "Blob" => json!(""),
        "uuid::Uuid" => json!(uuid::Uuid::nil()),
        "Duration" => json!({ "secs": 1, "nanos": 0 }),
        "SystemTime" => json!({ "secs_since_epoch": 1, "nanos_since_epoch": 0 }),
        _ if name == "jiff::Timestamp" || name.starts_with("chrono::DateTime") => json!("2000-01-01T00:00:00Z"),
        _ => json!(1),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::ops::Range;
    use std::time::{Duration, SystemTime};

    use super::*;
    use crate::round_trip::{Verbatim, decode};

    #[test]
    fn a_sample_decodes() {
        type Scalars = (bool, char, f32, String, uuid::Uuid, Duration, SystemTime, Option<u8>);
        type All = (Scalars, Vec<Result<(), u8>>, BTreeMap<u8, u8>, Range<i64>, Verbatim<[u8; 2]>);
        decode::<All>(&sample::<All>().unwrap()).unwrap();
    }
}

//! The fingerprint of a step's arguments.
//!
//! **This is a stored format.** A change to any hash below stalls runs that are in flight.
//!
//! Every value hashes to 64 bits: XXH3, seeded with its [`Tag`], over little-endian bytes.
//!
//! | Value | Hash |
//! |---|---|
//! | `None`, `()`, a unit struct | `Null` of nothing |
//! | `Some`, a newtype, `Verbatim` | that of the content |
//! | an integer | `Natural` or `Negative` of its magnitude, as 128 bits |
//! | a float | `Float` of it as an `f64`, with one zero and one NaN |
//! | a string, `char` or unit variant | `Text` of its UTF-8, less any encrypted secret |
//! | a `Secret` | that of a constant string |
//! | a tuple or array, and the arguments | `Tuple` of (the hash so far, the next), from zero |
//! | a sequence | `Bag` of (the count, the wrapping sum of the elements) |
//! | a map or struct | `Map` of (the count, the wrapping sum of `Entry` of (key, value)) |
//! | any other variant | `Entry` of (its name, its content) |

use std::fmt;
use std::sync::LazyLock;

use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use super::refusal::catch;
use super::secret::without_secrets;
use super::walk::{Group, Leaf, Sink, Step, walk};

/// A stable summary of a step's arguments, to tell whether a replay passes the same ones.
///
/// It ignores what a new build or another process may change without changing the meaning: type names, integer widths,
/// and the order of fields, maps and sequences. The order of sequences is ignored because serde shows a `HashSet` just
/// as it shows a `Vec`.
#[derive(Clone, Debug, Default)]
pub struct Fingerprint(u64);

impl Fingerprint {
    /// The fingerprint of no arguments.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the next argument. If its `Serialize` fails, panics or goes too deep, the whole argument
    /// counts as a constant: how far it got may depend on the order of a hashed collection.
    pub fn add<T: Serialize + ?Sized>(&mut self, argument: &T) {
        let mut hasher = Hasher::default();
        let hash = match catch(|| walk(argument, &mut hasher)) {
            Ok(Ok(())) => hasher.result,
            _ => Tag::Opaque.of(&[]),
        };
        self.0 = Tag::Tuple.of_pair(self.0, hash);
    }

    /// Adds the value that this JSON stands for, as [`add`](Self::add) would add it as a `serde_json::Value`, but without
    /// building one. An object must not have a key twice.
    ///
    /// # Errors
    ///
    /// If the text is not JSON.
    pub fn add_json(&mut self, json: &str) -> serde_json::Result<()> {
        self.0 = Tag::Tuple.of_pair(self.0, serde_json::from_str::<JsonHash>(json)?.0);
        Ok(())
    }

    /// The fingerprint, as a `bigint`.
    pub fn finish(self) -> i64 {
        self.0.cast_signed()
    }
}

#[derive(Clone, Copy)]
enum Tag {
    Opaque = 1,
    Null = 2,
    Bool = 3,
    Natural = 4,
    Negative = 5,
    Float = 6,
    Text = 7,
    Bytes = 8,
    Tuple = 9,
    Bag = 10,
    Map = 11,
    Entry = 12,
}

impl Tag {
    fn of(self, bytes: &[u8]) -> u64 {
        XxHash3_64::oneshot_with_seed(self as u64, bytes)
    }

    fn of_pair(self, first: u64, second: u64) -> u64 {
        self.of([first.to_le_bytes(), second.to_le_bytes()].as_flattened())
    }
}

#[derive(Default)]
struct Hasher {
    open: Vec<Partial>,
    result: u64,
}

/// A group whose children are still arriving.
struct Partial {
    group: Group,
    children: u64,
    state: u64,
    /// In a map or struct, the key whose value comes next.
    key: u64,
}

impl Hasher {
    fn absorb(&mut self, hash: u64) {
        let Some(parent) = self.open.last_mut() else {
            self.result = hash;
            return;
        };
        match parent.group {
            Group::Tuple(_) => parent.state = Tag::Tuple.of_pair(parent.state, hash),
            Group::Seq => parent.state = parent.state.wrapping_add(hash),
            Group::Map | Group::Struct(_) if parent.children % 2 == 0 => parent.key = hash,
            Group::Map | Group::Struct(_) => {
                parent.state = parent.state.wrapping_add(Tag::Entry.of_pair(parent.key, hash));
            }
            Group::Some | Group::Newtype(_) | Group::Verbatim | Group::Variant { .. } => {
                parent.state = hash;
            }
        }
        parent.children += 1;
    }
}

impl Sink for Hasher {
    fn leaf(&mut self, leaf: Leaf<'_>) -> Step {
        self.absorb(match leaf {
            Leaf::Unit | Leaf::None => Tag::Null.of(&[]),
            Leaf::Bool(value) => Tag::Bool.of(&[value.into()]),
            Leaf::Int(int) => integer(int.negative, int.magnitude),
            Leaf::F32(value) => float(value.into()),
            Leaf::F64(value) => float(value),
            Leaf::Raw(json) => raw(json),
            Leaf::Char(value) => text(value.encode_utf8(&mut [0; 4])),
            Leaf::Str(value) => text(value),
            Leaf::Bytes(bytes) => Tag::Bytes.of(bytes),
        });
        Ok(())
    }

    fn open(&mut self, group: Group) -> Step {
        self.open.push(Partial { group, children: 0, state: 0, key: 0 });
        Ok(())
    }

    fn close(&mut self) -> Step {
        let Partial { group, children, state, .. } = self.open.pop().expect("a walk closes only what it opened");
        self.absorb(match group {
            Group::Some | Group::Newtype(_) | Group::Verbatim | Group::Tuple(_) => state,
            Group::Seq => Tag::Bag.of_pair(children, state),
            Group::Map | Group::Struct(_) => Tag::Map.of_pair(children / 2, state),
            Group::Variant { name, .. } if children == 0 => text(name),
            Group::Variant { name, .. } => Tag::Entry.of_pair(text(name), state),
        });
        Ok(())
    }
}

/// The hash of a JSON value, computed while it is parsed.
struct JsonHash(u64);

impl<'de> Deserialize<'de> for JsonHash {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(JsonHasher).map(Self)
    }
}

struct JsonHasher;

impl<'de> Visitor<'de> for JsonHasher {
    type Value = u64;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<u64, E> {
        Ok(Tag::Null.of(&[]))
    }

    fn visit_bool<E>(self, value: bool) -> Result<u64, E> {
        Ok(Tag::Bool.of(&[value.into()]))
    }

    fn visit_u64<E>(self, value: u64) -> Result<u64, E> {
        Ok(integer(false, value.into()))
    }

    fn visit_i64<E>(self, value: i64) -> Result<u64, E> {
        Ok(integer(value < 0, value.unsigned_abs().into()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<u64, E> {
        Ok(float(value))
    }

    fn visit_str<E>(self, value: &str) -> Result<u64, E> {
        Ok(text(value))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<u64, A::Error> {
        let (mut count, mut sum) = (0, 0_u64);
        while let Some(JsonHash(element)) = elements.next_element()? {
            (count, sum) = (count + 1, sum.wrapping_add(element));
        }
        Ok(Tag::Bag.of_pair(count, sum))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<u64, A::Error> {
        let (mut count, mut sum) = (0, 0_u64);
        while let Some(JsonHash(key)) = entries.next_key()? {
            // With `arbitrary_precision`, serde_json presents a number as a map with this one key.
            if count == 0 && key == *NUMBER_KEY {
                return entries.next_value::<String>().map(|number| raw(&number));
            }
            (count, sum) = (count + 1, sum.wrapping_add(Tag::Entry.of_pair(key, entries.next_value::<JsonHash>()?.0)));
        }
        Ok(Tag::Map.of_pair(count, sum))
    }
}

static NUMBER_KEY: LazyLock<u64> = LazyLock::new(|| text("$serde_json::private::Number"));

fn text(text: &str) -> u64 {
    Tag::Text.of(without_secrets(text).as_bytes())
}

fn integer(negative: bool, magnitude: u128) -> u64 {
    if negative { Tag::Negative } else { Tag::Natural }.of(&magnitude.to_le_bytes())
}

fn float(value: f64) -> u64 {
    // The bits of a NaN vary by platform, and adding zero turns -0.0 into 0.0.
    let bits = if value.is_nan() { u64::MAX } else { (value + 0.0).to_bits() };
    Tag::Float.of(&bits.to_le_bytes())
}

/// Hashes a number as it would be hashed in a build without `arbitrary_precision`, and any other
/// JSON as text.
fn raw(json: &str) -> u64 {
    match (json.parse::<u64>(), json.parse::<i64>()) {
        (Ok(natural), _) => integer(false, natural.into()),
        (_, Ok(negative @ ..0)) => integer(true, negative.unsigned_abs().into()),
        _ => json.parse().map_or_else(|_| text(json), float),
    }
}

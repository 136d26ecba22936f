//! Whether a new type can decode every value that an old one has stored.

use std::collections::{BTreeMap, HashSet};

use super::Change;
use crate::round_trip::stored_shape::{Member, Shapes, StoredShape};

const KEEP_THE_TYPE: &str =
    "Keep the old type until no unfinished run holds such a value, or store the new one under a new name";

pub(super) struct Comparison<'a> {
    old: &'a Shapes,
    new: &'a Shapes,
    /// The pairs of named types that have been compared, so that each change is reported once and a recursive type ends.
    seen: HashSet<(&'a str, &'a str)>,
    pub changes: Vec<Change>,
}

/// A stored value, and a path within it.
struct Place<'a>(&'a str, String);

impl Place<'_> {
    fn at(&self, part: impl std::fmt::Display) -> Self {
        Self(self.0, format!("{}{part}", self.1))
    }

    fn text(&self) -> String {
        if self.1.is_empty() { self.0.to_owned() } else { format!("{}, at `{}`,", self.0, self.1) }
    }
}

/// A struct's own fields and those of the structs that it flattens, and the other types that it flattens.
type Flattened<'a> = (BTreeMap<&'a str, &'a Member>, Vec<&'a StoredShape>);

impl<'a> Comparison<'a> {
    pub fn new(old: &'a Shapes, new: &'a Shapes) -> Self {
        Self { old, new, seen: HashSet::new(), changes: Vec::new() }
    }

    pub fn report(&mut self, place: &str, problem: &str, remedy: &str) {
        self.changes.push(Change { place: place.to_owned(), problem: problem.to_owned(), remedy: remedy.to_owned() });
    }

    pub fn shapes(&mut self, place: &str, old: &'a StoredShape, new: &'a StoredShape) {
        self.compare(&Place(place, String::new()), old, new);
    }

    /// Compares with the one of several new types that fits best.
    pub fn any_of(&mut self, place: &str, old: &'a StoredShape, new: &'a [StoredShape]) {
        let changes_with = |new: &&'a StoredShape| {
            let mut trial = Self::new(self.old, self.new);
            trial.shapes(place, old, new);
            trial.changes.len()
        };
        if let Some(best) = new.iter().min_by_key(changes_with) {
            self.shapes(place, old, best);
        }
    }

    /// Compares two workflows' parameters, whose remedies are not serde's.
    pub fn inputs(&mut self, place: &str, old: &'a StoredShape, new: &'a StoredShape) {
        let ((old, _), (new, _)) = (flatten(self.old, old), flatten(self.new, new));
        for (name, now) in &new {
            if let Some(was) = old.get(name) {
                self.compare(&Place(place, format!(".{name}")), &was.shape, &now.shape);
            }
            if !is_optional(now) && old.get(name).is_none_or(|was| was.has_default) {
                let remedy = "Mark it `#[input(default)]` or, if it was renamed, `#[input(rename = \"..\")]`";
                self.report(place, &format!("now requires the parameter `{name}`"), remedy);
            }
        }
        for name in old.keys().filter(|name| !new.contains_key(*name)) {
            let remedy =
                format!("Keep it, or the parameter that has taken its place, with `#[input(rename = \"{name}\")]`");
            self.report(place, &format!("has lost the parameter `{name}`"), &remedy);
        }
    }

    fn compare(&mut self, place: &Place<'_>, old: &'a StoredShape, new: &'a StoredShape) {
        use StoredShape::{Enum, Leaf, List, Map, Named, Option, Secret, Struct, Tuple, Unchecked, Verbatim};
        if let (Named(was), Named(now)) = (old, new)
            && !self.seen.insert((was, now))
        {
            return;
        }
        match (resolve(self.old, old), resolve(self.new, new)) {
            (Unchecked(_), _) | (_, Unchecked(_)) => {}
            (_, Leaf(now)) if now == "serde_json::Value" => {}
            (Leaf(was), Leaf(now)) if can_read(now, was) => {}
            (Leaf(was), Option(_)) if was == "()" => {}
            (Option(was), Option(now)) | (Verbatim(was), Verbatim(now)) | (Secret(was), Secret(now)) => {
                self.compare(place, was, now)
            }
            (_, Option(now)) => self.compare(place, old, now),
            (List(was), List(now)) => self.compare(&place.at("[]"), was, now),
            (Tuple(was), List(now)) => was.iter().for_each(|was| self.compare(&place.at("[]"), was, now)),
            (Tuple(was), Tuple(now)) if was.len() == now.len() => {
                was.iter()
                    .zip(now)
                    .enumerate()
                    .for_each(|(n, (was, now))| self.compare(&place.at(format_args!("[{n}]")), was, now));
            }
            (Map(old_key, was), Map(new_key, now)) => {
                self.compare(&place.at("[key]"), old_key, new_key);
                self.compare(&place.at("[]"), was, now);
            }
            (was @ Struct { .. }, now @ Struct { denies_unknown, .. }) => {
                self.structs(place, was, now, *denies_unknown)
            }
            (Enum { tagging: was, .. }, Enum { tagging: now, .. }) if was != now => {
                self.report(&place.text(), "has another `tag` or `content`", KEEP_THE_TYPE);
            }
            (Enum { variants: was, .. }, Enum { variants: now, has_other, .. }) => {
                self.variants(place, was, now, *has_other)
            }
            (was, now) => {
                self.report(&place.text(), &format!("was {}, and is now {}", kind(was), kind(now)), KEEP_THE_TYPE)
            }
        }
    }

    fn structs(&mut self, place: &Place<'_>, old: &'a StoredShape, new: &'a StoredShape, denies_unknown: bool) {
        let ((mut old, old_flattened), (new, new_flattened)) = (flatten(self.old, old), flatten(self.new, new));
        for (name, now) in new {
            let mut names = std::iter::once(name).chain(now.aliases.iter().map(String::as_str));
            let was = names.find_map(|name| old.remove(name));
            was.into_iter().for_each(|was| self.compare(&place.at(format_args!(".{name}")), &was.shape, &now.shape));
            // A field that had a default may be missing from values that are older still.
            if !is_optional(now) && was.is_none_or(|was| was.has_default) {
                let remedy = "Make it an `Option`, or give it `#[serde(default)]`. If it was renamed, keep the stored name with \
                              `#[serde(rename = \"..\")]`";
                self.report(&place.text(), &format!("now requires the field `{name}`"), remedy);
            }
        }
        for name in old.keys().filter(|_| denies_unknown) {
            self.report(
                &place.text(),
                &format!("has lost the field `{name}`, and denies unknown ones"),
                "Keep the field, or remove `deny_unknown_fields`",
            );
        }
        for (n, now) in new_flattened.into_iter().enumerate() {
            match (old_flattened.get(n), now) {
                (Some(was), _) => self.compare(place, was, now),
                (None, StoredShape::Enum { .. }) => {
                    self.report(&place.text(), "now flattens an enum", "Make it an `Option`")
                }
                (None, _) => {}
            }
        }
    }

    fn variants(
        &mut self,
        place: &Place<'_>,
        old: &'a BTreeMap<String, Member>,
        new: &'a BTreeMap<String, Member>,
        has_other: bool,
    ) {
        for (name, was) in old {
            match new.get(name).or_else(|| new.values().find(|now| now.aliases.contains(name))) {
                Some(now) => self.compare(&place.at(format_args!("::{name}")), &was.shape, &now.shape),
                None if has_other && was.shape == StoredShape::leaf("()") => {}
                None => {
                    let remedy = format!(
                        "Keep it until no unfinished run holds one. If it was renamed, keep the stored name with `#[serde(rename = \"{name}\")]`"
                    );
                    self.report(&place.text(), &format!("has lost the variant `{name}`"), &remedy);
                }
            }
        }
    }
}

/// Follows names to a shape. A chain of names is no longer than their number, unless it is a circle.
fn resolve<'a>(types: &'a Shapes, mut shape: &'a StoredShape) -> &'a StoredShape {
    for _ in 0..types.0.len() {
        let StoredShape::Named(name) = shape else { break };
        shape = types.0.get(name).unwrap_or(shape);
    }
    shape
}

fn flatten<'a>(types: &'a Shapes, shape: &'a StoredShape) -> Flattened<'a> {
    let (mut all, mut others, mut to_visit, mut visited) = (BTreeMap::new(), Vec::new(), vec![shape], Vec::new());
    while let Some(shape) = to_visit.pop().map(|shape| resolve(types, shape)) {
        match shape {
            _ if visited.iter().any(|seen| std::ptr::eq(*seen, shape)) => {}
            StoredShape::Struct { fields, flattened, .. } => {
                all.extend(fields.iter().map(|(name, member)| (name.as_str(), member)));
                to_visit.extend(flattened);
            }
            other => others.push(other),
        }
        visited.push(shape);
    }
    (all, others)
}

/// serde fills in a missing `Option`, but not a newtype around one.
fn is_optional(member: &Member) -> bool {
    member.has_default || matches!(member.shape, StoredShape::Option(_))
}

/// Whether the leaf type `new` decodes every value of `old`.
fn can_read(new: &str, old: &str) -> bool {
    const TEXTS: [&str; 4] = ["String", "Box<str>", "PathBuf", "Box<Path>"];
    let integer = |name: &str| {
        let (sign, bits) = name.trim_start_matches("NonZero<").trim_end_matches('>').split_at_checked(1)?;
        let bits = if bits == "size" { 64 } else { bits.parse::<u32>().ok()? };
        ["i", "u"].contains(&sign).then_some((sign == "i", bits))
    };
    match (integer(old), integer(new)) {
        _ if new == old => true,
        (Some(_), Some(_)) if new.starts_with("NonZero") && !old.starts_with("NonZero") => false,
        (Some((was_signed, was)), Some((is_signed, now))) => {
            (was_signed == is_signed && now >= was) || (is_signed && now > was)
        }
        (Some(_), None) => new == "f64" || new == "f32",
        _ => {
            (old, new) == ("f32", "f64")
                || TEXTS.contains(&new) && (TEXTS.contains(&old) || ["char", "uuid::Uuid", "url::Url"].contains(&old))
        }
    }
}

fn kind(shape: &StoredShape) -> String {
    match shape {
        StoredShape::Leaf(name) | StoredShape::Unchecked(name) | StoredShape::Named(name) => format!("`{name}`"),
        StoredShape::Option(_) => "an `Option`".to_owned(),
        StoredShape::List(_) => "a list".to_owned(),
        StoredShape::Tuple(parts) => format!("a tuple of {}", parts.len()),
        StoredShape::Map(..) => "a map".to_owned(),
        StoredShape::Verbatim(_) => "`Verbatim`".to_owned(),
        StoredShape::Secret(_) => "a `Secret`".to_owned(),
        StoredShape::Struct { .. } => "a struct".to_owned(),
        StoredShape::Enum { .. } => "an enum".to_owned(),
    }
}

/// The names of the unchecked types in a shape, without following its named types.
pub(super) fn unchecked_in(shape: &StoredShape) -> Vec<&str> {
    match shape {
        StoredShape::Unchecked(name) => vec![name],
        other => other.parts().into_iter().flat_map(unchecked_in).collect(),
    }
}

//! A description of how a type is stored, from which a manifest tells whether one build can read what another has written.
//!
//! Users check the JSON form of these types in, so every later release must read it.

use std::any::type_name;
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::ops::Deref;

use serde::{Deserialize, Serialize};

use super::RoundTrip;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum StoredShape {
    /// A type with no parts that can change, such as `i64` or `uuid::Uuid`.
    Leaf(String),
    /// A type, by name, whose serde code is written by hand.
    Unchecked(String),
    /// A type that [`Shapes`] describes under this name.
    Named(String),
    Option(Box<Self>),
    List(Box<Self>),
    Tuple(Vec<Self>),
    Map(Box<Self>, Box<Self>),
    Verbatim(Box<Self>),
    Secret(Box<Self>),
    Struct {
        fields: BTreeMap<String, Member>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        flattened: Vec<Self>,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        denies_unknown: bool,
    },
    Enum {
        variants: BTreeMap<String, Member>,
        /// The names of the tag and the content, as far as it has them.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        tagging: Vec<String>,
        /// Whether a variant is `#[serde(other)]`.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        has_other: bool,
    },
}

/// A field or a variant.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Member {
    pub shape: StoredShape,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub aliases: Vec<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_default: bool,
}

/// A member as the derive gives it: its stored name, its aliases, whether it has a default, and its shape.
pub type MemberParts = (&'static str, &'static [&'static str], bool, StoredShape);

fn members(parts: impl IntoIterator<Item = MemberParts>) -> BTreeMap<String, Member> {
    let member = |(name, aliases, has_default, shape): MemberParts| {
        (name.to_owned(), Member { shape, aliases: aliases.iter().map(|&it| it.to_owned()).collect(), has_default })
    };
    parts.into_iter().map(member).collect()
}

#[allow(missing_docs)]
impl StoredShape {
    pub fn leaf(name: &str) -> Self {
        Self::Leaf(name.replace(' ', ""))
    }

    pub fn unchecked<T: ?Sized>() -> Self {
        Self::Unchecked(type_name::<T>().to_owned())
    }

    pub fn tuple<const N: usize>(parts: [Self; N]) -> Self {
        Self::Tuple(parts.into())
    }

    pub fn of_struct<const N: usize, const F: usize>(
        fields: [MemberParts; N],
        flattened: [Self; F],
        denies_unknown: bool,
    ) -> Self {
        Self::Struct { fields: members(fields), flattened: flattened.into(), denies_unknown }
    }

    pub fn of_enum<const N: usize>(variants: [MemberParts; N], tagging: &[&str], has_other: bool) -> Self {
        Self::Enum {
            variants: members(variants),
            tagging: tagging.iter().map(|&it| it.to_owned()).collect(),
            has_other,
        }
    }

    /// The shapes that are directly inside this one, without following a named type.
    pub(crate) fn parts(&self) -> Vec<&Self> {
        match self {
            Self::Unchecked(_) | Self::Leaf(_) | Self::Named(_) => Vec::new(),
            Self::Option(inner) | Self::List(inner) | Self::Verbatim(inner) | Self::Secret(inner) => vec![inner],
            Self::Tuple(parts) => parts.iter().collect(),
            Self::Map(key, value) => vec![key, value],
            Self::Struct { fields, flattened, .. } => fields.values().map(|it| &it.shape).chain(flattened).collect(),
            Self::Enum { variants, .. } => variants.values().map(|it| &it.shape).collect(),
        }
    }
}

/// The shapes of derived types, by name. They are kept apart from their uses because a type may hold itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Shapes(pub(crate) BTreeMap<String, StoredShape>);

impl Shapes {
    /// Describes `T`, unless that has been done or is under way, and returns a reference to it.
    pub fn named<T: ?Sized>(&mut self, describe: impl FnOnce(&mut Self) -> StoredShape) -> StoredShape {
        let name = type_name::<T>();
        if !self.0.contains_key(name) {
            self.0.insert(name.to_owned(), StoredShape::unchecked::<T>());
            let shape = describe(self);
            self.0.insert(name.to_owned(), shape);
        }
        StoredShape::Named(name.to_owned())
    }
}

/// Gives the shape of any type. Method lookup prefers this type's `shape`, which exists only if `T` is `RoundTrip`, and falls
/// back on that of [`Undescribed`]. So a type that cannot be stored gets no second compiler error here.
#[derive(Debug)]
pub struct Described<T: ?Sized>(Undescribed<T>);

/// See [`Described`].
#[derive(Debug)]
pub struct Undescribed<T: ?Sized>(PhantomData<T>);

/// Call `shape` on this.
pub fn described<T: ?Sized>() -> Described<T> {
    Described(Undescribed(PhantomData))
}

impl<T: RoundTrip> Described<T> {
    /// The type's shape.
    pub fn shape(&self, shapes: &mut Shapes) -> StoredShape {
        T::__describe(shapes)
    }
}

impl<T: ?Sized> Undescribed<T> {
    /// Says that the type is not checked.
    pub fn shape(&self, _: &mut Shapes) -> StoredShape {
        StoredShape::unchecked::<T>()
    }
}

impl<T: ?Sized> Deref for Described<T> {
    type Target = Undescribed<T>;

    fn deref(&self) -> &Undescribed<T> {
        &self.0
    }
}

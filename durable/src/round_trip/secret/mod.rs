//! Values that are encrypted before they leave the process.
//!
//! A secret is stored as `{"secret": "$durable.secret:<key's id>:<ciphertext>"}`, and that string is its *envelope*. Each
//! encryption gives another envelope, so that nobody can confirm a guess. Whatever hashes or compares JSON must therefore look past
//! envelopes, which it finds in the text: a `Verbatim` may hold them too.
//!
//! serde passes no arguments to a value, so the engine puts its keys in a task-local while it encodes and decodes. Without the
//! feature `secret` there is never a key.

#[cfg(feature = "secret")]
mod cipher;
#[cfg(feature = "secret")]
mod value;

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

#[cfg(feature = "secret")]
use cipher::Key;
#[cfg(feature = "secret")]
pub use value::Secret;

use super::RoundTrip;
use super::stored_shape::{Shapes, StoredShape};

const PREFIX: &str = "$durable.secret:";
/// serde's errors are only text, so this is how one that another key may cure is known.
const CANNOT_DECRYPT: &str = "a secret cannot be decrypted";

tokio::task_local! {
    static KEYS: SecretKeys;
}

#[cfg(not(feature = "secret"))]
#[derive(Clone)]
enum Key {}

#[cfg(not(feature = "secret"))]
impl Key {
    fn decrypt(&self, _: &str, _: &str) -> Option<String> {
        match *self {}
    }
}

/// An engine's keys, by id. The last one encrypts.
#[derive(Clone, Default)]
pub(crate) struct SecretKeys(Arc<Vec<(String, Key)>>);

impl SecretKeys {
    /// Runs `code`, in which secrets are encrypted and decrypted with these keys.
    pub fn apply<T>(&self, code: impl FnOnce() -> T) -> T {
        KEYS.sync_scope(self.clone(), code)
    }

    /// The same for a future.
    pub fn apply_to<F: Future>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        KEYS.scope(self.clone(), future)
    }

    /// The keys that the calling code is run with, if any.
    pub fn current() -> Option<Self> {
        KEYS.try_with(Self::clone).ok()
    }

    /// Whether values of this type would be refused for want of a key.
    pub fn cannot_store<T: RoundTrip>(&self) -> bool {
        thread_local! {
            static HOLDS_SECRET: RefCell<HashMap<std::any::TypeId, bool>> = RefCell::default();
        }
        fn is_or_holds(shape: &StoredShape) -> bool {
            matches!(shape, StoredShape::Secret(_)) || shape.parts().into_iter().any(is_or_holds)
        }
        let describe = || {
            let mut named = Shapes::default();
            is_or_holds(&T::__describe(&mut named)) || named.0.values().any(is_or_holds)
        };
        cfg!(feature = "secret")
            && self.0.is_empty()
            && HOLDS_SECRET.with_borrow_mut(|known| *known.entry(typeid::of::<T>()).or_insert_with(describe))
    }

    /// Returns text that is the same for two JSON texts if they differ only in how their secrets were encrypted. It would let one
    /// confirm a guess, so it must not leave the process.
    pub fn comparable<'t>(&self, json: &'t str) -> Cow<'t, str> {
        replace_envelopes(json, |envelope| match self.decrypt(envelope) {
            Ok(content) => blake3::hash(self.comparable(&content).as_bytes()).to_string(),
            Err(_) => envelope.to_owned(),
        })
    }

    /// The JSON in an envelope, which is given without its prefix.
    fn decrypt(&self, envelope: &str) -> Result<String, String> {
        let (id, ciphertext) =
            envelope.split_once(':').filter(|(id, _)| is_key_id(id)).ok_or("its secret is damaged")?;
        let (_, key) = self.0.iter().find(|(known, _)| known == id).ok_or_else(|| {
            format!("{CANNOT_DECRYPT}: it needs the key {id:?}, so pass that to `secret_key` on the builder")
        })?;
        key.decrypt(id, ciphertext).ok_or_else(|| {
            format!("{CANNOT_DECRYPT}: it was changed, or the key {id:?} is not the one that encrypted it")
        })
    }
}

#[cfg(feature = "secret")]
impl SecretKeys {
    /// Adds a key, which encrypts from now on. The error says why it is refused.
    pub fn add(&mut self, id: String, key: [u8; 32]) -> Result<(), String> {
        if !is_key_id(&id) {
            return Err("the id of a `secret_key` must have 1 to 64 ASCII letters, digits, `_`, `-` or `.`".to_owned());
        }
        if self.0.iter().any(|(known, _)| *known == id) {
            return Err(format!("`secret_key` is given the id {id:?} twice"));
        }
        Arc::make_mut(&mut self.0).push((id, Key::new(key)));
        Ok(())
    }

    /// A random key, for a check whose JSON is not kept.
    pub fn throwaway() -> Self {
        Self(Arc::new(Vec::from_iter(Key::random().map(|key| ("throwaway".to_owned(), key)))))
    }

    /// The JSON with its secrets encrypted anew, as far as these keys can, so that an old key does not pass from run to run for ever.
    pub fn renew<'t>(&self, json: &'t str) -> Cow<'t, str> {
        replace_envelopes(json, |envelope| {
            let renewed =
                self.decrypt(envelope).ok().and_then(|content| self.encrypt(self.renew(&content).trim_end()).ok());
            renewed.map_or_else(|| envelope.to_owned(), |renewed| renewed[PREFIX.len()..].to_owned())
        })
    }

    fn encrypt(&self, json: &str) -> Result<String, &'static str> {
        let (id, key) = self.0.last().ok_or("it is a secret, and this engine has no `secret_key`")?;
        Ok(format!(
            "{PREFIX}{id}:{}",
            key.encrypt(id, json).ok_or("the system gave no random bytes to encrypt it with")?
        ))
    }
}

#[cfg(not(feature = "secret"))]
impl SecretKeys {
    pub fn throwaway() -> Self {
        Self::default()
    }

    pub fn renew<'t>(&self, json: &'t str) -> Cow<'t, str> {
        json.into()
    }
}

/// The end of this decoding error, if a key is what it lacks.
pub(crate) fn lack_of_key(error: &str) -> Option<&str> {
    // An error that quotes a value has the quotation first.
    error.find(CANNOT_DECRYPT).filter(|at| !error[..*at].contains('"')).map(|at| &error[at..])
}

fn is_key_id(id: &str) -> bool {
    (1..=64).contains(&id.len()) && id.chars().all(|c| c != ':' && is_in_envelope(c))
}

fn is_in_envelope(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_-.:".contains(c)
}

/// Splits the text after a prefix at the end of its envelope.
fn split_envelope(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c| !is_in_envelope(c)).unwrap_or(text.len()))
}

fn replace_envelopes(text: &str, replace: impl Fn(&str) -> String) -> Cow<'_, str> {
    let Some((before, after)) = text.split_once(PREFIX) else { return text.into() };
    let parts = after.split(PREFIX).map(split_envelope);
    parts.fold(before.to_owned(), |text, (envelope, rest)| text + PREFIX + &replace(envelope) + rest).into()
}

/// The text with its envelopes emptied, so that it is the same whatever its secrets are.
pub(super) fn without_secrets(text: &str) -> Cow<'_, str> {
    replace_envelopes(text, |_| String::new())
}

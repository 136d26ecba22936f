//! Encrypting with one key.
//!
//! **This is a stored format.** A ciphertext is a random nonce of 24 bytes and then the output of XChaCha20-Poly1305, in unpadded
//! URL-safe Base64. The key's id is the associated data.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use chacha20poly1305::aead::{Aead, Generate, KeyInit, Payload};
use chacha20poly1305::{XChaCha20Poly1305, XNonce};
use zeroize::Zeroizing;

/// JSON is padded with spaces to a multiple of this many bytes, so that a short value cannot be told by its length.
const BLOCK: usize = 64;

#[derive(Clone)]
pub(super) struct Key(XChaCha20Poly1305);

impl Key {
    pub fn new(bytes: [u8; 32]) -> Self {
        Self(XChaCha20Poly1305::new((&*Zeroizing::new(bytes)).into()))
    }

    pub fn random() -> Option<Self> {
        <[u8; 32]>::try_generate().ok().map(Self::new)
    }

    pub fn encrypt(&self, id: &str, json: &str) -> Option<String> {
        let mut padded = Zeroizing::new(vec![b' '; json.len().next_multiple_of(BLOCK)]);
        padded[..json.len()].copy_from_slice(json.as_bytes());
        let nonce = XNonce::try_generate().ok()?;
        let encrypted = self.0.encrypt(&nonce, Payload { msg: &padded, aad: id.as_bytes() }).ok()?;
        Some(BASE64_URL_SAFE_NO_PAD.encode([&nonce[..], &encrypted].concat()))
    }

    pub fn decrypt(&self, id: &str, ciphertext: &str) -> Option<String> {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(ciphertext).ok()?;
        let (nonce, msg) = bytes.split_first_chunk::<24>()?;
        String::from_utf8(self.0.decrypt(nonce.into(), Payload { msg, aad: id.as_bytes() }).ok()?).ok()
    }
}

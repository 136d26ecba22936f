//! The superuser's password.

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};
use uuid::Uuid;

/// A random password, and the SCRAM verifier that the server stores for it (RFC 5803).
///
/// The server repeats a verifier's iterations at every login. Its own default of 4,096 would be most of what a connection costs, and a
/// password that cannot be guessed needs only one.
pub(super) fn generate() -> (String, String) {
    let (password, salt) = (Uuid::new_v4().simple().to_string(), Uuid::new_v4().into_bytes());
    let salted = hmac(password.as_bytes(), &[&salt[..], &1_u32.to_be_bytes()].concat());
    let (stored_key, server_key) = (Sha256::digest(hmac(&salted, b"Client Key")), hmac(&salted, b"Server Key"));
    let [salt, stored_key, server_key] = [&salt[..], &stored_key, &server_key].map(|it| BASE64_STANDARD.encode(it));
    (password, format!("SCRAM-SHA-256$1:{salt}${stored_key}:{server_key}"))
}

fn hmac(key: &[u8], message: &[u8]) -> Vec<u8> {
    let hmac = Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length");
    hmac.chain_update(message).finalize().into_bytes().to_vec()
}

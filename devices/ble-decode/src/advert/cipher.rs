//! AES as sensors use it: a 128-bit key, and CCM with a four-byte tag or plain counter mode.

use aes::Aes128;
use ccm::{
    Ccm, KeyInit,
    aead::{Aead, Payload},
    consts::{U4, U11, U12, U13},
};
use ctr::cipher::{KeyIvInit, StreamCipher};

use super::{DecodeError, Outcome};

/// Checks the tag, and returns the plaintext.
pub fn decrypt(key: &[u8], nonce: &[u8], aad: &[u8], ciphertext: &[u8], tag: &[u8]) -> Outcome<Vec<u8>> {
    let payload = Payload { msg: &[ciphertext, tag].concat(), aad };
    let plaintext = match nonce.len() {
        11 => decrypt_with::<Ccm<Aes128, U4, U11>>(key, nonce, payload),
        12 => decrypt_with::<Ccm<Aes128, U4, U12>>(key, nonce, payload),
        _ => decrypt_with::<Ccm<Aes128, U4, U13>>(key, nonce, payload),
    };
    plaintext.ok_or(DecodeError::WrongKey)
}

fn decrypt_with<C: KeyInit + Aead>(key: &[u8], nonce: &[u8], payload: Payload) -> Option<Vec<u8>> {
    let cipher = C::new_from_slice(key).ok()?;
    cipher.decrypt(nonce.try_into().ok()?, payload).ok()
}

/// Decrypts where there is no tag to check, and a nonce of 13 bytes: what remains of CCM is its counter mode.
pub fn decrypt_unchecked(key: &[u8], nonce: &[u8], ciphertext: &[u8]) -> Outcome<Vec<u8>> {
    let first_block = [&[1], nonce, &[0, 1]].concat();
    let mut cipher = ctr::Ctr32BE::<Aes128>::new_from_slices(key, &first_block).map_err(|_| DecodeError::WrongKey)?;
    let mut plaintext = ciphertext.to_vec();
    cipher.apply_keystream(&mut plaintext);
    Ok(plaintext)
}

/// Decrypts plain counter mode, whose little-endian counter starts at `counter`.
pub fn decrypt_from_counter(key: &[u8], counter: u16, ciphertext: &[u8]) -> Outcome<Vec<u8>> {
    let first_block = u128::from(counter).to_le_bytes();
    let mut cipher = ctr::Ctr128LE::<Aes128>::new_from_slices(key, &first_block).map_err(|_| DecodeError::WrongKey)?;
    let mut plaintext = ciphertext.to_vec();
    cipher.apply_keystream(&mut plaintext);
    Ok(plaintext)
}

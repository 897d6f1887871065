//! What peripherals' protocols need and Lua lacks. Each takes and gives bytes as Lua strings.

use aes::{
    Aes128,
    cipher::{BlockCipherDecrypt, BlockCipherEncrypt, KeyInit},
};
use bmahs_ble_decode::profile::Hex;
use crc::Crc;
use hmac::{Hmac, Mac};
use mlua::{BString, Error, Lua, LuaString, Result, Table};
use sha2::{Digest, Sha256};

use crate::clock::Time;

/// Nothing stops a helper half way, so its work is kept short.
const MAX_INPUT: usize = 1 << 20;

pub fn add(lua: &Lua, environment: &Table) -> Result<()> {
    macro_rules! define {
        ($name:literal, $function:expr) => {
            environment.set($name, lua.create_function($function)?)?
        };
    }
    define!("hex", |_, data: LuaString| Ok(hex::encode(bytes(&data)?)));
    define!("unhex", |_, text: LuaString| {
        let parsed = String::from_utf8_lossy(&bytes(&text)?).parse::<Hex>();
        parsed.map(|hex| BString::from(hex.0)).map_err(|_| Error::runtime("unhex: give two hex digits a byte"))
    });
    define!("crc", |_, (name, data): (String, LuaString)| checksum(&name, &bytes(&data)?));
    define!("sha256", |_, data: LuaString| Ok(BString::from(&Sha256::digest(bytes(&data)?)[..])));
    define!("hmac_sha256", |_, (key, data): (LuaString, LuaString)| {
        let mac = Hmac::<Sha256>::new_from_slice(&bytes(&key)?).map_err(Error::runtime)?;
        Ok(BString::from(&mac.chain_update(bytes(&data)?).finalize().into_bytes()[..]))
    });
    define!("aes_encrypt", |_, (key, block)| aes(&key, &block, |cipher, block| cipher.encrypt_block(block)));
    define!("aes_decrypt", |_, (key, block)| aes(&key, &block, |cipher, block| cipher.decrypt_block(block)));
    define!("random", |_, count: u8| {
        let mut random = vec![0; count.into()];
        getrandom::fill(&mut random).map_err(Error::runtime)?;
        Ok(BString::from(random))
    });
    define!("now", |_, ()| Ok(Time::now().millis() / 1000));
    Ok(())
}

fn bytes(text: &LuaString) -> Result<Vec<u8>> {
    let bytes = text.as_bytes();
    (bytes.len() <= MAX_INPUT).then(|| bytes.to_vec()).ok_or_else(|| Error::runtime("a helper takes 1 MiB at most"))
}

/// The names are those of the catalogue of CRC algorithms.
fn checksum(name: &str, data: &[u8]) -> Result<u32> {
    macro_rules! catalogue {
        ($($name:literal: $width:ty = $algorithm:ident,)*) => {
            match &*name.to_ascii_uppercase() {
                $($name => Ok(Crc::<$width>::new(&crc::$algorithm).checksum(data).into()),)*
                _ => Err(Error::runtime(format!("crc: the names are {}", [$($name),*].join(", ")))),
            }
        };
    }
    catalogue! {
        "CRC-8/SMBUS": u8 = CRC_8_SMBUS,
        "CRC-8/MAXIM-DOW": u8 = CRC_8_MAXIM_DOW,
        "CRC-8/NRSC-5": u8 = CRC_8_NRSC_5,
        "CRC-16/ARC": u16 = CRC_16_ARC,
        "CRC-16/MODBUS": u16 = CRC_16_MODBUS,
        "CRC-16/XMODEM": u16 = CRC_16_XMODEM,
        "CRC-16/KERMIT": u16 = CRC_16_KERMIT,
        "CRC-16/IBM-3740": u16 = CRC_16_IBM_3740,
        "CRC-16/IBM-SDLC": u16 = CRC_16_IBM_SDLC,
        "CRC-32/ISO-HDLC": u32 = CRC_32_ISO_HDLC,
        "CRC-32/ISCSI": u32 = CRC_32_ISCSI,
        "CRC-32/MPEG-2": u32 = CRC_32_MPEG_2,
    }
}

fn aes(key: &LuaString, block: &LuaString, apply: fn(&Aes128, &mut aes::Block)) -> Result<BString> {
    let (cipher, block) = (Aes128::new_from_slice(&key.as_bytes()), aes::Block::try_from(&block.as_bytes()[..]));
    let (Ok(cipher), Ok(mut block)) = (cipher, block) else {
        return Err(Error::runtime("AES takes a key of 16 bytes and a block of 16 bytes"));
    };
    apply(&cipher, &mut block);
    Ok(BString::from(&block[..]))
}

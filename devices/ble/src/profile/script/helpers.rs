//! What peripherals' protocols need and Lua lacks. Each takes and gives bytes as Lua strings.

use aes::{
    Aes128,
    cipher::{BlockCipherDecrypt, BlockCipherEncrypt, KeyInit},
};
use bmahs_ble_decode::profile::Hex;
use crc::Crc;
use hmac::{Hmac, Mac};
use jiff::{Timestamp, tz::TimeZone};
use mlua::{BString, Error, Lua, LuaString, Result, Table};
use sha2::{Digest, Sha256};

use crate::clock::Time;

/// Nothing stops a helper half way, so its work is kept short.
const MAX_INPUT_SIZE: usize = 1 << 20;

/// Adds the helpers to a script's environment.
pub fn add(lua: &Lua, environment: &Table) -> Result<()> {
    environment.set("hex", lua.create_function(to_hex)?)?;
    environment.set("unhex", lua.create_function(from_hex)?)?;
    environment.set("crc", lua.create_function(crc)?)?;
    environment.set("sha256", lua.create_function(sha256)?)?;
    environment.set("hmac_sha256", lua.create_function(hmac_sha256)?)?;
    environment.set("aes_encrypt", lua.create_function(aes_encrypt)?)?;
    environment.set("aes_decrypt", lua.create_function(aes_decrypt)?)?;
    environment.set("random", lua.create_function(random)?)?;
    environment.set("local_time", lua.create_function(local_time)?)?;
    let began = Time::now();
    environment.set("elapsed", lua.create_function(move |_, ()| Ok(began.elapsed().as_secs_f64()))?)?;
    environment.set("now", lua.create_function(|_, ()| Ok(Time::now().millis() / 1000))?)
}

fn to_hex(_: &Lua, data: LuaString) -> Result<String> {
    Ok(hex::encode(input_bytes(&data)?))
}

fn from_hex(_: &Lua, text: LuaString) -> Result<BString> {
    match String::from_utf8_lossy(&input_bytes(&text)?).parse() {
        Ok(Hex(bytes)) => Ok(bytes.into()),
        Err(_) => Err(Error::runtime("unhex: give two hex digits a byte")),
    }
}

/// Computes a checksum. The names are those of the catalogue of CRC algorithms.
fn crc(_: &Lua, (name, data): (String, LuaString)) -> Result<u32> {
    let data = input_bytes(&data)?;
    macro_rules! catalogue {
        ($($name:literal: $width:ty = $algorithm:ident,)*) => {
            match &*name.to_ascii_uppercase() {
                $($name => Ok(Crc::<$width>::new(&crc::$algorithm).checksum(&data).into()),)*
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

fn sha256(_: &Lua, data: LuaString) -> Result<BString> {
    let digest = Sha256::digest(input_bytes(&data)?);
    Ok(BString::from(&digest[..]))
}

fn hmac_sha256(_: &Lua, (key, data): (LuaString, LuaString)) -> Result<BString> {
    let mac = Hmac::<Sha256>::new_from_slice(&input_bytes(&key)?).map_err(Error::runtime)?;
    let tag = mac.chain_update(input_bytes(&data)?).finalize().into_bytes();
    Ok(BString::from(&tag[..]))
}

fn aes_encrypt(_: &Lua, (key, block): (LuaString, LuaString)) -> Result<BString> {
    let (cipher, mut block) = aes_inputs(&key, &block)?;
    cipher.encrypt_block(&mut block);
    Ok(BString::from(&block[..]))
}

fn aes_decrypt(_: &Lua, (key, block): (LuaString, LuaString)) -> Result<BString> {
    let (cipher, mut block) = aes_inputs(&key, &block)?;
    cipher.decrypt_block(&mut block);
    Ok(BString::from(&block[..]))
}

fn random(_: &Lua, count: u8) -> Result<BString> {
    let mut bytes = vec![0; count.into()];
    getrandom::fill(&mut bytes).map_err(Error::runtime)?;
    Ok(bytes.into())
}

/// Returns the year, month, day, hour, minute and second in this machine's time zone.
fn local_time(_: &Lua, (): ()) -> Result<(i16, i8, i8, i8, i8, i8)> {
    let now = Timestamp::from_millisecond(Time::now().millis()).map_err(Error::runtime)?;
    let time = TimeZone::system().to_datetime(now);
    Ok((time.year(), time.month(), time.day(), time.hour(), time.minute(), time.second()))
}

fn aes_inputs(key: &LuaString, block: &LuaString) -> Result<(Aes128, aes::Block)> {
    let wrong_size = || Error::runtime("AES takes a key of 16 bytes and a block of 16 bytes");
    let cipher = Aes128::new_from_slice(&key.as_bytes()).map_err(|_| wrong_size())?;
    let block = aes::Block::try_from(&block.as_bytes()[..]).map_err(|_| wrong_size())?;
    Ok((cipher, block))
}

fn input_bytes(text: &LuaString) -> Result<Vec<u8>> {
    let bytes = text.as_bytes();
    if bytes.len() > MAX_INPUT_SIZE {
        return Err(Error::runtime("a helper takes 1 MiB at most"));
    }
    Ok(bytes.to_vec())
}

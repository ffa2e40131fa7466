//! Values as the stream spells them, from the log's rows and from a query's alike.

mod charset;
mod json;
mod logged;
mod number;
mod queried;
mod time;

pub use charset::Charset;
pub use json::{needs_decimal, patch};
pub use logged::{Cell, Stored, code};
pub use number::float_text;
pub use queried::Queried;

fn append_hex(bytes: &[u8], zeros: usize, out: &mut Vec<u8>) {
    const DIGITS: &[u8; 16] = b"0123456789abcdef";
    out.extend_from_slice(b"\\x");
    out.extend(
        bytes.iter().flat_map(|byte| [DIGITS[usize::from(byte >> 4)], DIGITS[usize::from(byte & 15)]]),
    );
    out.resize(out.len() + 2 * zeros, b'0');
}

fn append_bits(bytes: &[u8], width: u32, out: &mut Vec<u8>) {
    let bits = bytes.iter().fold(0, |bits, byte| bits << 8 | u64::from(*byte));
    out.extend((0..width.min(64)).rev().map(|place| b'0' + (bits >> place & 1) as u8));
}

//! The digits of integers, floats and packed decimals.

use std::fmt::LowerExp;

use anyhow::{Result, ensure};

use super::super::fields::Fields;

const GROUP_DIGITS: usize = 9;
/// The bytes that hold so many digits.
const GROUP_BYTES: [usize; 10] = [0, 1, 1, 2, 2, 3, 3, 4, 4, 4];

/// With zeros before it, up to `width` digits.
#[inline]
pub fn append_digits(mut number: u64, width: usize, out: &mut Vec<u8>) {
    let (mut digits, mut start) = ([b'0'; 20], 20);
    while number > 0 {
        start -= 1;
        digits[start] += (number % 10) as u8;
        number /= 10;
    }
    out.extend_from_slice(&digits[start.min(20 - width)..]);
}

#[inline]
pub fn append_signed(number: i64, out: &mut Vec<u8>) {
    out.extend((number < 0).then_some(b'-'));
    append_digits(number.unsigned_abs(), 1, out);
}

/// The fewest digits that read back as `number`, laid out as the server would.
pub fn float_text(number: impl LowerExp) -> String {
    let scientific = format!("{number:e}");
    let Some((mantissa, Ok(exponent))) =
        scientific.split_once('e').map(|(mantissa, exponent)| (mantissa, exponent.parse::<i32>()))
    else {
        return scientific;
    };
    let (sign, digits) = (if mantissa.starts_with('-') { "-" } else { "" }, mantissa.replace(['-', '.'], ""));
    let whole = exponent.unsigned_abs() as usize + 1;
    match exponent {
        -15..0 => format!("{sign}0.{}{digits}", "0".repeat(whole - 2)),
        0.. if whole < digits.len() => format!("{sign}{}.{}", &digits[..whole], &digits[whole..]),
        0..15 => format!("{sign}{digits:0<whole$}"),
        _ => scientific,
    }
}

pub fn decimal_bytes(precision: usize, scale: usize) -> usize {
    let bytes = |digits: usize| digits / GROUP_DIGITS * 4 + GROUP_BYTES[digits % GROUP_DIGITS];
    bytes(precision.saturating_sub(scale)) + bytes(scale)
}

/// Groups of digits, big-endian, with the top bit flipped, and all bits again if it is negative.
pub fn append_decimal(packed: &[u8], precision: usize, scale: usize, out: &mut Vec<u8>) -> Result<()> {
    let mut plain = [0; 64];
    ensure!(scale <= precision && (1..=plain.len()).contains(&packed.len()), "a decimal is malformed");
    let flip = if packed[0] & 0x80 == 0 { 0xff } else { 0 };
    plain.iter_mut().zip(packed).for_each(|(plain, byte)| *plain = byte ^ flip);
    plain[0] ^= 0x80;
    out.extend((flip != 0).then_some(b'-'));
    let (mut groups, start, whole) = (Fields(&plain[..packed.len()]), out.len(), precision - scale);
    let full = |digits| std::iter::repeat_n(GROUP_DIGITS, digits / GROUP_DIGITS);
    for digits in [whole % GROUP_DIGITS].into_iter().chain(full(whole)) {
        append_digits(
            groups.big_endian(GROUP_BYTES[digits])?,
            if out.len() == start { 0 } else { digits },
            out,
        );
    }
    out.extend((out.len() == start).then_some(b'0'));
    out.extend((scale > 0).then_some(b'.'));
    for digits in full(scale).chain([scale % GROUP_DIGITS]) {
        append_digits(groups.big_endian(GROUP_BYTES[digits])?, digits, out);
    }
    Ok(())
}

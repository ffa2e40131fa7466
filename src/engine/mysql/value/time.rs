//! Dates and times from their packed forms. None passes through a calendar, so zero dates stay.

use anyhow::Result;

use super::super::fields::Fields;
use super::number::append_digits;

/// Inside JSON a fraction has all six digits; in a column it has no zeros at its end.
#[derive(Clone, Copy, PartialEq)]
pub enum Fraction {
    Full,
    Trimmed,
}

pub fn append_date([year, month, day]: [u64; 3], out: &mut Vec<u8>) {
    append_digits(year, 4, out);
    for part in [month, day] {
        out.push(b'-');
        append_digits(part, 2, out);
    }
}

pub fn append_clock([hours, minutes, seconds]: [u64; 3], micros: u64, fraction: Fraction, out: &mut Vec<u8>) {
    append_digits(hours, 2, out);
    for part in [minutes, seconds] {
        out.push(b':');
        append_digits(part, 2, out);
    }
    if micros > 0 || fraction == Fraction::Full {
        out.push(b'.');
        append_digits(micros, 6, out);
        while fraction == Fraction::Trimmed && out.pop_if(|digit| *digit == b'0').is_some() {}
    }
}

/// The low 24 bits are microseconds.
pub fn append_duration(packed: i64, fraction: Fraction, out: &mut Vec<u8>) {
    out.extend((packed < 0).then_some(b'-'));
    let (clock, micros) = (packed.unsigned_abs() >> 24, packed.unsigned_abs() & 0xff_ffff);
    append_clock([clock >> 12 & 0x3ff, clock >> 6 & 63, clock & 63], micros, fraction, out);
}

pub fn date_of(packed: u64) -> [u64; 3] {
    [(packed >> 46) / 13, (packed >> 46) % 13, packed >> 41 & 31]
}

pub fn append_datetime(packed: u64, fraction: Fraction, out: &mut Vec<u8>) {
    append_date(date_of(packed), out);
    out.push(b' ');
    append_clock(
        [packed >> 36 & 31, packed >> 30 & 63, packed >> 24 & 63],
        packed & 0xff_ffff,
        fraction,
        out,
    );
}

pub fn append_timestamp(seconds: u64, micros: u64, out: &mut Vec<u8>) -> Result<()> {
    let utc = jiff::tz::Offset::UTC.to_datetime(jiff::Timestamp::from_second(seconds as i64)?);
    let date = [utc.year(), utc.month().into(), utc.day().into()].map(|part| part as u64);
    append_date(if seconds == 0 && micros == 0 { [0; 3] } else { date }, out);
    out.push(b' ');
    append_clock([seconds / 3600 % 24, seconds / 60 % 60, seconds % 60], micros, Fraction::Trimmed, out);
    out.extend_from_slice(b"+00");
    Ok(())
}

/// How many bytes hold a fraction of so many digits, and what their unit is in microseconds.
fn fraction_layout(digits: u8) -> (usize, u64) {
    let bytes = usize::from(digits.min(6).div_ceil(2));
    (bytes, [0, 10_000, 100, 1][bytes])
}

pub fn read_micros(row: &mut Fields<'_>, digits: u8) -> Result<u64> {
    let (bytes, unit) = fraction_layout(digits);
    Ok(row.big_endian(bytes)? * unit)
}

/// The clock and its fraction are one number, counted from the middle of its range.
pub fn read_duration(row: &mut Fields<'_>, digits: u8) -> Result<i64> {
    let (bytes, unit) = fraction_layout(digits);
    let number = row.big_endian(3 + bytes)? as i64 - (0x80_0000 << (8 * bytes));
    let (clock, fraction) = (number.abs() >> (8 * bytes), number.abs() & ((1 << (8 * bytes)) - 1));
    Ok(number.signum() * (clock << 24 | (fraction * unit as i64)))
}

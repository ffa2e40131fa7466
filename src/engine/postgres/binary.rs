//! The binary forms of common types, which a server takes in about half the time that it needs to parse their texts.
//!
//! Only a text as the server itself would print it is converted. Any other is left to the server, with all its rules.

use bytes::BufMut;
use jiff::civil::Date;

/// Counted from 1 on the first day of the year 1.
const FIRST_DAY_OF_2000: i64 = 730_120;
const MAX_NUMERIC_BYTES: usize = 1000;
const NEGATIVE: u16 = 0x4000;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Form {
    Text,
    Bool,
    Int2,
    Int4,
    Int8,
    Float4,
    Float8,
    Numeric,
    Date,
    Timestamp,
    Timestamptz,
    Uuid,
    Bytea,
    Jsonb,
}

impl Form {
    /// For a type of `pg_catalog`.
    pub fn of(type_name: &str) -> Option<Self> {
        Some(match type_name {
            "text" | "varchar" | "bpchar" | "json" => Self::Text,
            "bool" => Self::Bool,
            "int2" => Self::Int2,
            "int4" => Self::Int4,
            "int8" => Self::Int8,
            "float4" => Self::Float4,
            "float8" => Self::Float8,
            "numeric" => Self::Numeric,
            "date" => Self::Date,
            "timestamp" => Self::Timestamp,
            "timestamptz" => Self::Timestamptz,
            "uuid" => Self::Uuid,
            "bytea" => Self::Bytea,
            "jsonb" => Self::Jsonb,
            _ => return None,
        })
    }

    /// Those of the type and of its array.
    pub fn oids(self) -> [u32; 2] {
        match self {
            Self::Text => [25, 1009],
            Self::Bool => [16, 1000],
            Self::Int2 => [21, 1005],
            Self::Int4 => [23, 1007],
            Self::Int8 => [20, 1016],
            Self::Float4 => [700, 1021],
            Self::Float8 => [701, 1022],
            Self::Numeric => [1700, 1231],
            Self::Date => [1082, 1182],
            Self::Timestamp => [1114, 1115],
            Self::Timestamptz => [1184, 1185],
            Self::Uuid => [2950, 2951],
            Self::Bytea => [17, 1001],
            Self::Jsonb => [3802, 3807],
        }
    }

    /// Appends a value after its length, as COPY and arrays both have it. After `None`, `out` is of no use.
    #[inline]
    pub fn put(self, text: Option<&[u8]>, out: &mut Vec<u8>) -> Option<()> {
        out.put_i32(-1);
        let (Some(text), start) = (text, out.len()) else { return Some(()) };
        match self {
            Self::Text => out.put_slice(text),
            Self::Bool => out.put_u8([b"f", b"t"].iter().position(|own| *own == text)? as u8),
            Self::Int2 => out.put_i16(integer(text)?.try_into().ok()?),
            Self::Int4 => out.put_i32(integer(text)?.try_into().ok()?),
            Self::Int8 => out.put_i64(integer(text)?),
            Self::Float4 => out.put_f32(real(text, f32::is_normal)?),
            Self::Float8 => out.put_f64(real(text, f64::is_normal)?),
            Self::Numeric => numeric(text, out)?,
            Self::Date => out.put_i32(days(text)? as i32),
            Self::Timestamp => out.put_i64(microseconds(text)?),
            Self::Timestamptz => out.put_i64(microseconds(text.strip_suffix(b"+00")?)?),
            Self::Uuid => {
                let is_grouped = text.len() == 36 && [8, 13, 18, 23].iter().all(|place| text[*place] == b'-');
                is_grouped.then_some(())?;
                [0..8, 9..13, 14..18, 19..23, 24..36]
                    .into_iter()
                    .try_for_each(|group| unhex(&text[group], out))?
            }
            Self::Bytea => unhex(text.strip_prefix(b"\\x")?, out)?,
            Self::Jsonb => {
                out.put_u8(1);
                out.put_slice(text)
            }
        }
        let length = i32::try_from(out.len() - start).ok()?;
        out[start - 4..start].copy_from_slice(&length.to_be_bytes());
        Some(())
    }
}

/// Of 1 to 18 digits, which cannot overflow.
#[inline]
fn digits(text: &[u8]) -> Option<i64> {
    let add = |sum: i64, digit: &u8| digit.is_ascii_digit().then(|| sum * 10 + i64::from(digit - b'0'));
    (1..=18).contains(&text.len()).then(|| text.iter().try_fold(0, add))?
}

#[inline]
fn integer(text: &[u8]) -> Option<i64> {
    match text {
        _ if text.len() > 18 => str::from_utf8(text).ok()?.parse().ok(),
        [b'-', rest @ ..] => digits(rest).map(|size| -size),
        _ => digits(text),
    }
}

/// The server refuses a number that is out of range, where Rust gives zero or infinity.
fn real<T: std::str::FromStr + Copy>(text: &[u8], is_normal: fn(T) -> bool) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok().filter(|real| is_normal(*real) || text == b"0")
}

fn unhex(text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let start = out.len();
    out.resize(start + text.len() / 2, 0);
    hex::decode_to_slice(text, &mut out[start..]).ok()
}

/// In digits of base 10,000, counted from the point. The server drops zeros at either end.
#[inline]
fn numeric(text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let (sign, text) = text.strip_prefix(b"-").map_or((0, text), |size| (NEGATIVE, size));
    let point = text.iter().position(|byte| *byte == b'.').unwrap_or(text.len());
    let (whole, fraction) = (&text[..point], text.get(point + 1..).unwrap_or_default());
    (point > 0 && text.len() <= MAX_NUMERIC_BYTES).then_some(())?;
    let (before, after) = (whole.len().div_ceil(4) as u16, fraction.len().div_ceil(4) as u16);
    [before + after, before - 1, sign, fraction.len() as u16]
        .into_iter()
        .for_each(|field| out.put_u16(field));
    for group in whole.rchunks(4).rev() {
        out.put_u16(digits(group)? as u16);
    }
    for group in fraction.chunks(4) {
        out.put_u16(digits(group)? as u16 * [1000, 100, 10, 1][group.len() - 1]);
    }
    Some(())
}

/// Since 2000.
#[inline]
fn days(text: &[u8]) -> Option<i64> {
    let [year @ .., b'-', _, _, b'-', _, _] = <&[u8; 10]>::try_from(text).ok()? else { return None };
    let year = digits(year).filter(|year| *year > 0)?;
    let day = Date::new(year as i16, digits(&text[5..7])? as i8, digits(&text[8..])? as i8).ok()?;
    // Four years take 1,461 days, less one for each century that is no multiple of four.
    let past = year - 1;
    Some(past * 1461 / 4 - past / 100 + past / 400 + i64::from(day.day_of_year()) - FIRST_DAY_OF_2000)
}

#[inline]
fn microseconds(text: &[u8]) -> Option<i64> {
    let (day, time) = text.split_at_checked(10)?;
    let fraction = match time {
        [b' ', _, _, b':', _, _, b':', _, _] => 0,
        [b' ', _, _, b':', _, _, b':', _, _, b'.', rest @ ..] => {
            digits(rest)? * 10_i64.pow(6_usize.checked_sub(rest.len())? as u32)
        }
        _ => return None,
    };
    let part = |at: usize, limit: i64| digits(&time[at..at + 2]).filter(|part| *part < limit);
    Some((((days(day)? * 24 + part(1, 24)?) * 60 + part(4, 60)?) * 60 + part(7, 60)?) * 1_000_000 + fraction)
}

#[cfg(test)]
mod tests {
    use jiff::ToSpan;
    use jiff::civil::date;

    use super::Form::*;

    #[test]
    fn days_are_counted_as_the_calendar_does() {
        for day in date(1, 1, 1).series(97.days()).chain([date(2000, 1, 1), date(9999, 12, 31)]) {
            let expected = day.duration_since(date(2000, 1, 1)).as_hours() / 24;
            assert_eq!(super::days(day.to_string().as_bytes()), Some(expected), "{day}");
        }
    }

    #[test]
    fn a_text_that_the_server_would_refuse_or_read_by_its_own_rules_is_left_to_it() {
        let cases: [(_, &[&str]); 11] = [
            (Bool, &["", "true", "1"]),
            (Int2, &["", "-", "32768", " 1", "1.0", "0x1"]),
            (Int8, &["9223372036854775808", "1_000"]),
            (Float4, &["1e39", "1e-46", "NaN", "inf", "Infinity"]),
            (Float8, &["1e309", "1e-400", ""]),
            (Numeric, &["", "-", ".5", "NaN", "1e5", "1.2.3", "--1"]),
            (Date, &["0000-01-01", "2025-02-29", "2025-13-01", "0044-03-15 BC", "infinity", "2025/01/01"]),
            (
                Timestamp,
                &["2025-01-01", "2025-01-01 24:00:00", "2025-01-01 00:00:60", "2025-01-01 00:00:00.1234567"],
            ),
            (Timestamptz, &["2025-01-01 00:00:00", "2025-01-01 00:00:00+01", "2025-01-01 00:00:00.+00"]),
            (Uuid, &["00000000000000000000000000000000", "0000000g-0000-0000-0000-000000000000"]),
            (Bytea, &["ab", "\\x0", "\\x0 0"]),
        ];
        for (form, texts) in cases {
            for text in texts {
                assert_eq!(form.put(Some(text.as_bytes()), &mut Vec::new()), None, "{form:?} {text}");
            }
        }
    }
}

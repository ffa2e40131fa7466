//! The values that one engine has and another cannot hold, and what REPLACEBADVALUES puts in their place.

use super::Accepts;
use crate::lcr::{Kind, Value};

/// What a value is to be checked for on its way to a column.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Limit {
    /// A day of the calendar.
    RealDate,
    /// UTF-8 with no NUL.
    CleanText,
    /// The years 0 to 9999.
    NearDate,
    Finite,
}

impl Limit {
    /// `is_loose` is the source column's.
    pub fn between(is_loose: bool, kind: Kind, accepts: Accepts) -> Option<Self> {
        let is_date = |kind| matches!(kind, Kind::Date | Kind::Timestamp | Kind::TimestampTz);
        match accepts {
            Accepts::Text(wanted) if is_loose && is_date(kind) && is_date(wanted) => Some(Self::RealDate),
            Accepts::Text(wanted) if is_loose && wanted != Kind::HexBinary => {
                matches!(kind, Kind::Text | Kind::Json).then_some(Self::CleanText)
            }
            Accepts::Loose(wanted) if !is_loose && is_date(wanted) && kind != Kind::Dynamic => {
                Some(Self::NearDate)
            }
            Accepts::Loose(Kind::Float | Kind::Decimal) if !is_loose && kind != Kind::Dynamic => {
                Some(Self::Finite)
            }
            _ => None,
        }
    }

    /// Why the value is beyond it, if it is.
    #[inline]
    pub fn breach(self, value: &[u8]) -> Option<&'static str> {
        match self {
            Self::RealDate => (!is_day(value)).then_some("the calendar has no such day"),
            Self::CleanText if value.contains(&0) => Some("the text holds a NUL character"),
            Self::CleanText => {
                str::from_utf8(value).is_err().then_some("the text holds half of a surrogate pair")
            }
            Self::NearDate => (value.get(4) != Some(&b'-') || value.ends_with(b" BC"))
                .then_some("it is outside the years 1 to 9999"),
            Self::Finite => {
                matches!(value, b"NaN" | b"Infinity" | b"-Infinity").then_some("it is not a finite number")
            }
        }
    }

    pub fn append_replacement(self, value: &[u8], out: &mut Vec<u8>) {
        match self {
            Self::CleanText => {
                Value::Bytes(String::from_utf8_lossy(value).replace('\0', "\u{fffd}").as_bytes())
                    .append_to(out)
            }
            _ => Value::Null.append_to(out),
        }
    }
}

fn is_day(text: &[u8]) -> bool {
    let number = |range: std::ops::Range<usize>| str::from_utf8(text.get(range)?).ok()?.parse::<i16>().ok();
    let day = || {
        jiff::civil::Date::new(
            number(0..4).filter(|year| *year > 0)?,
            number(5..7)? as i8,
            number(8..10)? as i8,
        )
        .ok()
    };
    day().is_some()
}

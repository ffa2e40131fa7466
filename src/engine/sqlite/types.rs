//! Declared types and constants, between SQLite and other engines.

use rusqlite::types::ValueRef;

use super::text::{is_any, words};
use crate::engine::literal;
use crate::lcr::Kind;

/// The word TEXT keeps SQLite from turning these values into numbers, and the first word lets the
/// type be recognised on the way back.
const DECLARED: [(Kind, &str); 13] = [
    (Kind::Boolean, "BOOLEAN"),
    (Kind::Integer, "INTEGER"),
    (Kind::Float, "REAL"),
    (Kind::Text, "TEXT"),
    (Kind::HexBinary, "BLOB"),
    (Kind::Decimal, "NUMERIC TEXT"),
    (Kind::Date, "DATE TEXT"),
    (Kind::Time, "TIME TEXT"),
    (Kind::Duration, "DURATION TEXT"),
    (Kind::Timestamp, "TIMESTAMP TEXT"),
    (Kind::TimestampTz, "TIMESTAMPTZ TEXT"),
    (Kind::Json, "JSON TEXT"),
    (Kind::Uuid, "UUID TEXT"),
];
const USUAL: [(Kind, &[&str]); 4] = [
    (Kind::Boolean, &["BOOL"]),
    (
        Kind::Integer,
        &["INT", "INTEGER", "TINYINT", "SMALLINT", "MEDIUMINT", "BIGINT", "INT2", "INT4", "INT8"],
    ),
    (Kind::Float, &["FLOAT", "DOUBLE"]),
    (Kind::Decimal, &["NUMERIC", "DECIMAL"]),
];

pub fn declared_type(kind: Kind) -> &'static str {
    DECLARED.iter().find(|(other, _)| *other == kind).map_or("TEXT", |(_, declared)| declared)
}

/// A column declared as a date may hold any spelling of one, and so counts as text.
pub fn kind_of(declared: &str) -> Kind {
    let ours = DECLARED.iter().find(|(_, other)| declared.eq_ignore_ascii_case(other)).map(|(kind, _)| *kind);
    let usual = || USUAL.iter().find(|(_, names)| words(declared).iter().any(|word| is_any(word, names)));
    ours.or_else(|| usual().map(|(kind, _)| *kind)).unwrap_or(Kind::Text)
}

/// A constant in the form that `kind` names.
pub fn to_text(value: ValueRef<'_>, kind: Kind) -> Option<String> {
    match (value, kind) {
        (ValueRef::Null, _) => None,
        (ValueRef::Text(bytes) | ValueRef::Blob(bytes), Kind::HexBinary) => {
            Some(format!("\\x{}", hex::encode(bytes)))
        }
        (ValueRef::Blob(_), _) => None,
        (ValueRef::Integer(number), _) => Some(number.to_string()),
        (ValueRef::Real(real), _) => Some(format!("{real:?}")),
        (ValueRef::Text(text), _) => String::from_utf8(text.to_vec()).ok(),
    }
}

/// The literal for such a constant, which a column stores as it would the same value from the stream.
pub fn to_literal(text: &str, kind: Kind) -> String {
    match (kind, text) {
        (Kind::Boolean, "t") => "1".into(),
        (Kind::Boolean, "f") => "0".into(),
        (Kind::Float, "Infinity") => "9e999".into(),
        (Kind::Float, "-Infinity") => "-9e999".into(),
        (Kind::Integer | Kind::Float, _) if text.parse::<f64>().is_ok_and(f64::is_finite) => text.into(),
        (Kind::HexBinary, _) => format!("x{}", literal(text.trim_start_matches("\\x"))),
        _ => literal(text),
    }
}

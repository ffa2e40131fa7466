//! Selects a column so that its values come out just as they do from the log.

use std::net::Ipv6Addr;

use anyhow::Result;

use super::super::quote;
use super::super::schema::Column;
use super::number::float_text;
use super::{Charset, append_bits, append_hex};
use crate::lcr::Kind;

#[derive(Clone, Copy)]
enum Form {
    AsItIs,
    Float,
    Double,
    Text(Charset),
    Binary,
    Bits(u32),
    /// With this after it.
    Time(&'static str),
    Json,
    Address,
}

pub struct Queried {
    pub expression: String,
    form: Form,
}

impl Queried {
    pub fn new(column: &Column) -> Result<Self> {
        let name = quote(&column.name);
        let as_bytes = format!("CAST({name} AS BINARY)");
        let (expression, form) = match (&*column.base, column.kind()) {
            // By itself, the server would print too few digits.
            ("float", _) => (format!("{name} * 1e0"), Form::Float),
            ("double", _) => (format!("{name} * 1e0"), Form::Double),
            ("bit", _) => (name, Form::Bits(column.argument(0).unwrap_or(1))),
            ("json", _) => (name, Form::Json),
            ("inet6", _) => (name, Form::Address),
            _ if column.is_string() => match column.charset()? {
                Charset::Utf8 if column.coding.charset() != Some("binary") => (name, Form::AsItIs),
                charset => (as_bytes, Form::Text(charset)),
            },
            (base, _) if column.is_zerofill || base == "year" => (format!("{name} + 0"), Form::AsItIs),
            (_, Kind::HexBinary) => (name, Form::Binary),
            (_, Kind::Duration | Kind::Timestamp) => (name, Form::Time("")),
            (_, Kind::TimestampTz) => (name, Form::Time("+00")),
            _ => (name, Form::AsItIs),
        };
        Ok(Self { expression, form })
    }

    #[inline]
    pub fn append(&self, value: &[u8], out: &mut Vec<u8>) -> Result<()> {
        match self.form {
            Form::AsItIs => out.extend_from_slice(value),
            Form::Float => out.extend(float_text(str::from_utf8(value)?.parse::<f64>()? as f32).bytes()),
            Form::Double => out.extend(float_text(str::from_utf8(value)?.parse::<f64>()?).bytes()),
            Form::Text(charset) => charset.append(value, out),
            Form::Binary => append_hex(value, 0, out),
            Form::Bits(width) => append_bits(value, width, out),
            Form::Time(zone) => {
                let text = str::from_utf8(value)?;
                let trimmed =
                    if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.') } else { text };
                out.extend(trimmed.bytes().chain(zone.bytes()));
            }
            // The server breaks the lines of long binary values in it, which JSON does not allow.
            Form::Json => {
                out.extend(value.split(|byte| *byte == b'\n').collect::<Vec<_>>().join(&b"\\n"[..]))
            }
            Form::Address => out.extend(str::from_utf8(value)?.parse::<Ipv6Addr>()?.to_string().bytes()),
        }
        Ok(())
    }
}

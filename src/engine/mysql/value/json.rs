//! MySQL's binary JSON, and changes to it, as the text that the server would print.

use anyhow::{Context, Result, bail, ensure};
use base64::Engine as _;

use super::super::fields::Fields;
use super::logged::code;
use super::number::{append_decimal, append_digits, append_signed, float_text};
use super::time::{self, Fraction};

/// The server stops at 100.
const MAX_DEPTH: u32 = 128;
const BASE64_LINE_BYTES: usize = 57;

enum Json {
    /// Its text.
    Scalar(Vec<u8>),
    Array(Vec<Json>),
    /// In order of the keys' lengths, and then of their bytes.
    Object(Vec<(Vec<u8>, Json)>),
}

fn double_text(number: f64) -> String {
    let text = float_text(number);
    if text.contains(['.', 'e']) { text } else { text + ".0" }
}

/// Whether a number's text would come out differently if the server read it as JSON, but not as a decimal.
pub fn needs_decimal(number: &str) -> bool {
    let (whole, fraction) = number.trim_start_matches('-').split_once('.').unwrap_or((number, ""));
    let is_plain = !number.contains(['e', 'E']) && whole.len() + fraction.len() <= 65 && fraction.len() <= 30;
    let is_integer = number.parse::<i64>().is_ok() || number.parse::<u64>().is_ok();
    is_plain && !is_integer && number.parse().is_ok_and(|double| double_text(double) != number)
}

fn append_string(text: &[u8], out: &mut Vec<u8>) {
    out.push(b'"');
    for &byte in text {
        match b"\"\\\x08\x0c\n\r\t".iter().position(|special| *special == byte) {
            Some(place) => out.extend([b'\\', b"\"\\bfnrt"[place]]),
            None if byte < 0x20 => out.extend(format!("\\u{byte:04x}").bytes()),
            None => out.push(byte),
        }
    }
    out.push(b'"');
}

fn sized<'a>(fields: &mut Fields<'a>) -> Result<&'a [u8]> {
    crate::lcr::varint::take_bytes(&mut fields.0).context("a JSON value is malformed")
}

/// A value of an SQL type.
fn append_opaque(mut fields: Fields<'_>, out: &mut Vec<u8>) -> Result<()> {
    let (kind, mut body, mut text) = (fields.byte()?, Fields(sized(&mut fields)?), Vec::new());
    match kind {
        code::DECIMAL => {
            let (precision, scale) = (body.byte()?.into(), body.byte()?.into());
            return append_decimal(body.0, precision, scale, out);
        }
        code::DATE => time::append_date(time::date_of(body.number(8)?), &mut text),
        code::OLD_TIME => time::append_duration(body.number(8)? as i64, Fraction::Full, &mut text),
        code::OLD_DATETIME | code::OLD_TIMESTAMP => {
            time::append_datetime(body.number(8)?, Fraction::Full, &mut text)
        }
        code::VAR_STRING => text.extend(body.0),
        _ => {
            let lines =
                body.0.chunks(BASE64_LINE_BYTES).map(|line| base64::prelude::BASE64_STANDARD.encode(line));
            text.extend(format!("base64:type{kind}:{}", lines.collect::<Vec<_>>().join("\n")).bytes());
        }
    }
    append_string(&text, out);
    Ok(())
}

impl Json {
    fn read(document: &[u8]) -> Result<Self> {
        document
            .split_first()
            .map_or(Ok(Self::Scalar(b"null".into())), |(kind, body)| Self::value(*kind, body, 0))
    }

    fn value(kind: u8, body: &[u8], depth: u32) -> Result<Self> {
        let (mut fields, mut text) = (Fields(body), Vec::new());
        match kind {
            0..=3 => return Self::container(kind < 2, if kind & 1 == 0 { 2 } else { 4 }, body, depth),
            4 => text.extend(["null", "true", "false"][usize::from(fields.byte()? % 3)].bytes()),
            5 => append_signed((fields.number(2)? as i16).into(), &mut text),
            7 => append_signed((fields.number(4)? as i32).into(), &mut text),
            9 => append_signed(fields.number(8)? as i64, &mut text),
            6 | 8 | 10 => append_digits(fields.number(1 << (kind / 2 - 2))?, 1, &mut text),
            11 => text.extend(double_text(f64::from_bits(fields.number(8)?)).bytes()),
            12 => append_string(sized(&mut fields)?, &mut text),
            15 => append_opaque(fields, &mut text)?,
            _ => bail!("a JSON value is of the unknown type {kind}"),
        }
        Ok(Self::Scalar(text))
    }

    /// Its counts and offsets have `width` bytes. A value that fits stands in its offset's place.
    fn container(is_object: bool, width: usize, body: &[u8], depth: u32) -> Result<Self> {
        ensure!(depth < MAX_DEPTH, "a JSON value is nested too deeply");
        let mut head = Fields(body);
        let (count, _size) = (head.number(width)?, head.number(width)?);
        let from = |offset: u64| {
            body.get(offset as usize..).filter(|_| offset > 0).context("a JSON value is malformed")
        };
        let key = |_| Ok(Fields(from(head.number(width)?)?).bytes(head.number(2)? as usize)?.to_vec());
        let keys: Vec<Vec<u8>> = (0..if is_object { count } else { 0 }).map(key).collect::<Result<_>>()?;
        let value = |_| {
            let (kind, slot) = (head.byte()?, head.bytes(width)?);
            let is_inline = matches!((kind, width), (4..=6, _) | (7 | 8, 4));
            Self::value(kind, if is_inline { slot } else { from(Fields(slot).number(width)?)? }, depth + 1)
        };
        let values: Vec<Self> = (0..count).map(value).collect::<Result<_>>()?;
        Ok(if is_object { Self::Object(keys.into_iter().zip(values).collect()) } else { Self::Array(values) })
    }

    fn append_to(&self, out: &mut Vec<u8>) {
        let separate =
            |place: usize, out: &mut Vec<u8>| out.extend_from_slice(if place > 0 { b", " } else { b"" });
        match self {
            Self::Scalar(text) => out.extend_from_slice(text),
            Self::Array(values) => {
                out.push(b'[');
                for (place, value) in values.iter().enumerate() {
                    separate(place, out);
                    value.append_to(out);
                }
                out.push(b']');
            }
            Self::Object(members) => {
                out.push(b'{');
                for (place, (key, value)) in members.iter().enumerate() {
                    separate(place, out);
                    append_string(key, out);
                    out.extend_from_slice(b": ");
                    value.append_to(out);
                }
                out.push(b'}');
            }
        }
    }

    /// Puts `value` at the end of `path`, beside what is there or in its place; with none, removes that.
    fn edit(&mut self, path: &str, value: Option<Self>, is_insertion: bool) -> Option<()> {
        if path.is_empty() {
            return value.map(|value| *self = value);
        }
        if let Some((index, rest)) = path.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            // Anything else counts as an array of itself.
            let Self::Array(values) = self else { return self.edit(rest, value, is_insertion) };
            let place = match index.strip_prefix("last") {
                Some(back) => {
                    values.len().saturating_sub(1 + back.trim_start_matches('-').parse().unwrap_or(0))
                }
                None => index.parse().ok()?,
            };
            match value {
                Some(value) if rest.is_empty() && is_insertion => {
                    values.insert(place.min(values.len()), value)
                }
                None if rest.is_empty() && place < values.len() => drop(values.remove(place)),
                value => values.get_mut(place)?.edit(rest, value, is_insertion)?,
            }
            return Some(());
        }
        let (path, Self::Object(members)) = (path.strip_prefix('.')?, self) else { return None };
        let (key, rest) = if path.starts_with('"') {
            let mut quoted = serde_json::Deserializer::from_str(path).into_iter::<String>();
            (quoted.next()?.ok()?, &path[quoted.byte_offset()..])
        } else {
            let (key, rest) = path.split_at(path.find(['.', '[']).unwrap_or(path.len()));
            (key.to_owned(), rest)
        };
        match (members.binary_search_by_key(&(key.len(), key.as_bytes()), |(key, _)| (key.len(), key)), value)
        {
            (Ok(place), None) if rest.is_empty() => drop(members.remove(place)),
            (Ok(place), value) => members[place].1.edit(rest, value, is_insertion)?,
            (Err(place), value) => {
                members.insert(place, (key.into_bytes(), value.filter(|_| rest.is_empty())?))
            }
        }
        Some(())
    }
}

pub fn append_json(document: &[u8], out: &mut Vec<u8>) -> Result<()> {
    Json::read(document).map(|json| json.append_to(out))
}

/// Appends the text of `document` after the changes that the log lists in place of a new value.
pub fn patch(document: &[u8], changes: &[u8], out: &mut Vec<u8>) -> Result<()> {
    const INSERT: u8 = 1;
    const REMOVE: u8 = 2;
    let (mut json, mut changes) = (Json::read(document)?, Fields(changes));
    while !changes.0.is_empty() {
        let (operation, path) = (changes.byte()?, str::from_utf8(changes.packed_bytes()?)?);
        let value = (operation != REMOVE).then(|| Json::read(changes.packed_bytes()?)).transpose()?;
        let edited = path.strip_prefix('$').and_then(|legs| json.edit(legs, value, operation == INSERT));
        edited.with_context(|| format!("a JSON value has nothing at {path}, which the log changes"))?;
    }
    json.append_to(out);
    Ok(())
}

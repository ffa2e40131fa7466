//! How the log stores a value of each type.

use std::io::Read;
use std::net::{Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result, bail, ensure};

use super::super::fields::Fields;
use super::super::schema::Column;
use super::json::append_json;
use super::number::{append_decimal, append_digits, append_signed, decimal_bytes, float_text};
use super::time::{self, Fraction};
use super::{Charset, append_bits, append_hex};

/// The numbers of the types.
pub mod code {
    pub const TINY: u8 = 1;
    pub const SHORT: u8 = 2;
    pub const LONG: u8 = 3;
    pub const FLOAT: u8 = 4;
    pub const DOUBLE: u8 = 5;
    pub const OLD_TIMESTAMP: u8 = 7;
    pub const BIG: u8 = 8;
    pub const MEDIUM: u8 = 9;
    pub const DATE: u8 = 10;
    pub const OLD_TIME: u8 = 11;
    pub const OLD_DATETIME: u8 = 12;
    pub const YEAR: u8 = 13;
    pub const VARCHAR: u8 = 15;
    pub const BIT: u8 = 16;
    pub const TIMESTAMP: u8 = 17;
    pub const DATETIME: u8 = 18;
    pub const TIME: u8 = 19;
    pub const COMPRESSED_BLOB: u8 = 140;
    pub const COMPRESSED_VARCHAR: u8 = 141;
    pub const VECTOR: u8 = 242;
    pub const JSON: u8 = 245;
    pub const DECIMAL: u8 = 246;
    pub const ENUM: u8 = 247;
    pub const SET: u8 = 248;
    pub const BLOB: u8 = 252;
    pub const VAR_STRING: u8 = 253;
    pub const CHAR: u8 = 254;
    pub const GEOMETRY: u8 = 255;
}

/// A column's type as the log gives it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Stored {
    pub code: u8,
    /// A string's most bytes, the bytes of a large value's length or of an enum, or a number of digits or bits.
    pub size: usize,
    pub scale: u8,
}

impl Stored {
    pub fn read(code: u8, metadata: &mut Fields<'_>) -> Result<Self> {
        use code::*;
        let (code, size, scale) = match code {
            TINY | SHORT | LONG | BIG | MEDIUM | DATE | YEAR | OLD_TIMESTAMP | OLD_TIME | OLD_DATETIME => {
                (code, 0, 0)
            }
            FLOAT | DOUBLE | BLOB | COMPRESSED_BLOB | JSON | GEOMETRY | VECTOR => {
                (code, metadata.number(1)?, 0)
            }
            TIMESTAMP | DATETIME | TIME => (code, 0, metadata.byte()?),
            VARCHAR | COMPRESSED_VARCHAR => (code, metadata.number(2)?, 0),
            DECIMAL => (code, metadata.number(1)?, metadata.byte()?),
            BIT => (code, metadata.number(1)? + 8 * metadata.number(1)?, 0),
            // Two bits of the real type's number are borrowed for the length.
            CHAR => {
                let real = metadata.byte()?;
                (real | 0x30, u64::from(!real & 0x30) << 4 | metadata.number(1)?, 0)
            }
            _ => bail!("a column is of the type number {code}, which is unknown to redotrail"),
        };
        Ok(Self { code, size: size as usize, scale })
    }

    /// The log does not say how many digits such a value has after the point.
    pub fn is_old_time(self) -> bool {
        matches!(self.code, code::OLD_TIME | code::OLD_DATETIME | code::OLD_TIMESTAMP)
    }

    /// The column of this type in the character set of `column`, whose other facts are kept.
    pub fn describe(self, mut column: Column) -> Result<Column> {
        use code::*;
        let size =
            |bytes| ["tiny", "", "medium", "long"].get(bytes - 1).context("a column's type is malformed");
        let (base, arguments): (String, Vec<usize>) = match self.code {
            TINY => ("tinyint".into(), vec![]),
            SHORT => ("smallint".into(), vec![]),
            MEDIUM => ("mediumint".into(), vec![]),
            LONG => ("int".into(), vec![]),
            BIG => ("bigint".into(), vec![]),
            FLOAT => ("float".into(), vec![]),
            DOUBLE => ("double".into(), vec![]),
            DECIMAL => ("decimal".into(), vec![self.size, self.scale.into()]),
            DATE => ("date".into(), vec![]),
            YEAR => ("year".into(), vec![]),
            TIME | OLD_TIME => ("time".into(), vec![self.scale.into()]),
            DATETIME | OLD_DATETIME => ("datetime".into(), vec![self.scale.into()]),
            TIMESTAMP | OLD_TIMESTAMP => ("timestamp".into(), vec![self.scale.into()]),
            BIT => ("bit".into(), vec![self.size]),
            JSON => ("json".into(), vec![]),
            GEOMETRY => ("geometry".into(), vec![]),
            VECTOR => ("vector".into(), vec![]),
            ENUM => ("enum".into(), vec![]),
            SET => ("set".into(), vec![]),
            BLOB | COMPRESSED_BLOB => (format!("{}text", size(self.size.max(1))?), vec![]),
            _ => {
                let widest = Charset::widest(column.coding.charset().unwrap_or_default());
                (if self.code == CHAR { "char" } else { "varchar" }.into(), vec![self.size / widest])
            }
        };
        column.base = base;
        column.is_unsigned &= self.code != YEAR;
        column.arguments.extend(arguments.iter().map(usize::to_string));
        column.set_coding(column.coding.clone());
        Ok(column)
    }
}

enum Spelling {
    Text(Charset),
    /// With zeros after it, up to this many bytes.
    Binary(usize),
    Uuid,
    Address,
}

/// Decodes one column's values.
pub struct Cell {
    stored: Stored,
    is_unsigned: bool,
    spelling: Spelling,
    labels: Vec<String>,
}

impl Cell {
    pub fn new(stored: Stored, column: &Column) -> Result<Self> {
        ensure!(
            !stored.is_old_time() || column.argument(0).unwrap_or(0) == 0,
            "the column {} has the time format of MariaDB 5.3, which the log does not describe; rebuild the table with ALTER TABLE ... FORCE",
            column.name
        );
        let spelling = match &*column.base {
            "uuid" => Spelling::Uuid,
            "inet4" | "inet6" => Spelling::Address,
            _ if column.is_string() => Spelling::Text(column.charset()?),
            _ => Spelling::Binary(if stored.code == code::CHAR { stored.size } else { 0 }),
        };
        let labels = if column.has_labels() { column.arguments.clone() } else { Vec::new() };
        Ok(Self { stored, is_unsigned: column.is_unsigned, spelling, labels })
    }

    pub fn is_json(&self) -> bool {
        self.stored.code == code::JSON
    }

    /// The bytes of a value whose length comes first.
    #[inline]
    pub fn bytes<'a>(&self, row: &mut Fields<'a>) -> Result<&'a [u8]> {
        match self.stored {
            Stored { code: code::CHAR | code::VARCHAR | code::COMPRESSED_VARCHAR, size, .. } => {
                row.counted(1 + usize::from(size > 255))
            }
            Stored { size, .. } => row.counted(size.min(4)),
        }
    }

    /// Appends the text of the value that comes next in `row`.
    #[inline]
    pub fn append(&self, row: &mut Fields<'_>, out: &mut Vec<u8>) -> Result<()> {
        use code::*;
        let Stored { code, size, scale } = self.stored;
        let in_decimal = |number: u64| [number / 10_000, number / 100 % 100, number % 100];
        match code {
            TINY | SHORT => self.append_integer(row, code.into(), out)?,
            MEDIUM => self.append_integer(row, 3, out)?,
            LONG => self.append_integer(row, 4, out)?,
            BIG => self.append_integer(row, 8, out)?,
            FLOAT => out.extend(float_text(f32::from_bits(row.number(4)? as u32)).bytes()),
            DOUBLE => out.extend(float_text(f64::from_bits(row.number(8)?)).bytes()),
            DECIMAL => {
                append_decimal(row.bytes(decimal_bytes(size, scale.into()))?, size, scale.into(), out)?
            }
            YEAR => append_digits(
                Some(row.number(1)?).filter(|year| *year > 0).map_or(0, |year| 1900 + year),
                1,
                out,
            ),
            DATE => {
                row.number(3).map(|date| time::append_date([date >> 9, date >> 5 & 15, date & 31], out))?
            }
            TIME => time::append_duration(time::read_duration(row, scale)?, Fraction::Trimmed, out),
            DATETIME => {
                let packed = (row.big_endian(5)? & !(1 << 39)) << 24 | time::read_micros(row, scale)?;
                time::append_datetime(packed, Fraction::Trimmed, out);
            }
            TIMESTAMP => time::append_timestamp(row.big_endian(4)?, time::read_micros(row, scale)?, out)?,
            OLD_TIMESTAMP => time::append_timestamp(row.number(4)?, 0, out)?,
            OLD_TIME => {
                let number = (row.number(3)? as i64) << 40 >> 40;
                out.extend((number < 0).then_some(b'-'));
                time::append_clock(in_decimal(number.unsigned_abs()), 0, Fraction::Trimmed, out);
            }
            OLD_DATETIME => {
                let number = row.number(8)?;
                time::append_date(in_decimal(number / 1_000_000), out);
                out.push(b' ');
                time::append_clock(in_decimal(number % 1_000_000), 0, Fraction::Trimmed, out);
            }
            BIT => append_bits(row.bytes(size.div_ceil(8))?, size as u32, out),
            ENUM => {
                if let Some(place) = (row.number(size.min(2))? as usize).checked_sub(1) {
                    out.extend(self.labels.get(place).context("an enum's value has no label")?.bytes());
                }
            }
            SET => {
                let members = row.number(size.min(8))?;
                ensure!(
                    members.checked_shr(self.labels.len() as u32).unwrap_or(0) == 0,
                    "a set's member has no label"
                );
                let start = out.len();
                for (label, _) in self.labels.iter().zip(0..64).filter(|(_, place)| members >> place & 1 == 1)
                {
                    out.extend((out.len() > start).then_some(b',').into_iter().chain(label.bytes()));
                }
            }
            JSON => append_json(self.bytes(row)?, out)?,
            COMPRESSED_BLOB | COMPRESSED_VARCHAR => self.append_string(&expand(self.bytes(row)?)?, out),
            _ => self.append_string(self.bytes(row)?, out),
        }
        Ok(())
    }

    #[inline]
    fn append_integer(&self, row: &mut Fields<'_>, bytes: usize, out: &mut Vec<u8>) -> Result<()> {
        let (number, spare) = (row.number(bytes)?, 64 - 8 * bytes);
        if self.is_unsigned {
            append_digits(number, 1, out)
        } else {
            append_signed((number as i64) << spare >> spare, out)
        }
        Ok(())
    }

    #[inline]
    fn append_string(&self, bytes: &[u8], out: &mut Vec<u8>) {
        let padded = || std::array::from_fn::<u8, 16, _>(|place| bytes.get(place).copied().unwrap_or(0));
        match self.spelling {
            Spelling::Text(charset) => charset.append(bytes, out),
            Spelling::Binary(length) => append_hex(bytes, length.saturating_sub(bytes.len()), out),
            Spelling::Uuid => {
                let digits = hex::encode(padded());
                out.extend(
                    [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &digits[group]).join("-").bytes(),
                );
            }
            Spelling::Address if self.stored.size == 4 => {
                out.extend(Ipv4Addr::from((u128::from_be_bytes(padded()) >> 96) as u32).to_string().bytes())
            }
            Spelling::Address => out.extend(Ipv6Addr::from(padded()).to_string().bytes()),
        }
    }
}

/// The value of one of MariaDB's COMPRESSED columns. Its first byte says how it is packed.
fn expand(stored: &[u8]) -> Result<Vec<u8>> {
    let (mut fields, mut plain) = (Fields(stored), Vec::new());
    let header = fields.byte().unwrap_or(0);
    let length = fields.big_endian((header & 7).into())?;
    match header >> 3 {
        0 => return Ok(fields.0.to_vec()),
        0x10 => flate2::read::ZlibDecoder::new(fields.0).take(length).read_to_end(&mut plain)?,
        0x11 => flate2::read::DeflateDecoder::new(fields.0).take(length).read_to_end(&mut plain)?,
        _ => bail!("a value is compressed in an unknown way"),
    };
    ensure!(plain.len() as u64 == length, "a compressed value is cut short");
    Ok(plain)
}

//! Turns text of any of the servers' character sets into UTF-8, just as they would.
//!
//! A byte that stands for no character becomes half of a surrogate pair, U+DC00 plus the byte, which
//! MySQL's own UTF-8 allows too. Nothing is lost that way, and a stricter target is seen to refuse it.

use std::collections::HashMap;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use encoding_rs::Encoding;
use mysql_common::collations::{Collation, CollationId};

const UNASSIGNED: u32 = 0xdc00;

pub struct Legacy {
    nearest: &'static Encoding,
    differences: HashMap<u32, u32>,
    singles: Vec<u32>,
    keeps_ascii: bool,
}

static LEGACY: LazyLock<HashMap<&'static str, Legacy>> = LazyLock::new(|| {
    let lines = include_str!("charsets.txt").lines().filter(|line| !line.starts_with('#'));
    let mut words = lines.flat_map(str::split_whitespace).peekable();
    let read = || {
        let (name, nearest) = (words.next()?, Encoding::for_label(words.next()?.as_bytes())?);
        let mut legacy =
            Legacy { nearest, differences: HashMap::new(), singles: Vec::new(), keeps_ascii: true };
        while let Some((codes, character)) =
            words.next_if(|word| word.contains('=')).and_then(|word| word.split_once('='))
        {
            let (first, last) = codes.split_once('-').unwrap_or((codes, codes));
            let number = |digits| u32::from_str_radix(digits, 16).ok();
            legacy.differences.extend((number(first)?..=number(last)?).zip(number(character)?..));
        }
        legacy.singles =
            (0..=255).map(|byte| legacy.character(&[byte]).unwrap_or(UNASSIGNED + u32::from(byte))).collect();
        legacy.keeps_ascii = legacy.singles.iter().copied().take(128).eq(0..128);
        Some((name, legacy))
    };
    std::iter::from_fn(read).collect()
});

impl Legacy {
    fn character(&self, code: &[u8]) -> Option<u32> {
        let number = code.iter().fold(0, |number, byte| number << 8 | u32::from(*byte));
        self.differences.get(&number).copied().or_else(|| {
            let decoded = self.nearest.decode_without_bom_handling_and_without_replacement(code)?;
            let mut characters = decoded.chars();
            characters.next().filter(|_| characters.next().is_none()).map(u32::from)
        })
    }

    fn length_of_first(&self, text: &[u8]) -> usize {
        match (self.nearest.name(), text) {
            (_, [..=0x80, ..] | [_]) | ("Shift_JIS", [0xa0..=0xdf, ..]) => 1,
            _ if self.nearest.is_single_byte() => 1,
            ("EUC-JP", [0x8f, _, _, ..]) => 3,
            ("gb18030", [_, b'0'..=b'9', _, _, ..]) => 4,
            _ => 2,
        }
    }

    fn append(&self, mut text: &[u8], out: &mut Vec<u8>) {
        while let Some(code) = text.split_off(..self.length_of_first(text)) {
            match code {
                [byte] => push(self.singles[usize::from(*byte)], out),
                code => match self.character(code) {
                    Some(character) => push(character, out),
                    None => code.iter().for_each(|byte| push(UNASSIGNED + u32::from(*byte), out)),
                },
            }
        }
    }
}

fn push(character: u32, out: &mut Vec<u8>) {
    match char::from_u32(character) {
        Some(character) => out.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes()),
        None => out.extend([0xed, 0x80 | (character >> 6 & 0x3f) as u8, 0x80 | (character & 0x3f) as u8]),
    }
}

#[derive(Clone, Copy)]
pub enum Charset {
    Utf8,
    /// Big-endian, with this many bytes to each character.
    Wide(usize),
    Utf16(&'static Encoding),
    Legacy(&'static Legacy),
}

impl Charset {
    pub fn named(name: &str) -> Result<Self> {
        Ok(match name {
            "utf8" | "utf8mb3" | "utf8mb4" | "binary" => Self::Utf8,
            "ucs2" => Self::Wide(2),
            "utf32" => Self::Wide(4),
            "utf16" => Self::Utf16(encoding_rs::UTF_16BE),
            "utf16le" => Self::Utf16(encoding_rs::UTF_16LE),
            _ => Self::Legacy(
                LEGACY
                    .get(name)
                    .with_context(|| format!("the character set {name} is unknown to redotrail"))?,
            ),
        })
    }

    /// The name of a collation's character set. MariaDB numbers its own collations in blocks.
    pub fn name_of(collation: u64, is_mariadb: bool) -> Result<String> {
        let wide = |place: u64| {
            ["utf8mb3", "utf8mb4", "ucs2", "utf16", "utf32"]
                .get(place as usize)
                .map(|name| (*name).to_owned())
        };
        let name = match (collation, is_mariadb) {
            (576..=767, true) => wide([0, 1, 2, 3, 9, 4][(collation as usize - 576) / 32]),
            (2048.., true) => wide((collation - 2048) / 256),
            _ => u16::try_from(collation % if is_mariadb { 1024 } else { u64::MAX })
                .map(CollationId::from)
                .ok()
                .filter(|id| *id != CollationId::UNKNOWN_COLLATION_ID)
                .map(|id| Collation::resolve(id).charset().to_owned()),
        };
        let name =
            name.with_context(|| format!("the collation number {collation} is unknown to redotrail"))?;
        Ok(if name == "utf8" { "utf8mb3".into() } else { name })
    }

    /// The name of a collation that MySQL has too.
    pub fn collation_of(number: u64) -> Option<String> {
        let id = CollationId::from(u16::try_from(number).ok()?);
        (id != CollationId::UNKNOWN_COLLATION_ID).then(|| Collation::resolve(id).collation().to_owned())
    }

    /// The most bytes of one character.
    pub fn widest(name: &str) -> usize {
        match name {
            "utf8mb4" | "utf16" | "utf16le" | "utf32" | "gb18030" => 4,
            "utf8mb3" | "ujis" | "eucjpms" => 3,
            "ucs2" | "big5" | "sjis" | "cp932" | "euckr" | "gb2312" | "gbk" => 2,
            _ => 1,
        }
    }

    #[inline]
    pub fn append(self, text: &[u8], out: &mut Vec<u8>) {
        match self {
            Self::Utf8 => out.extend_from_slice(text),
            Self::Legacy(legacy) if legacy.keeps_ascii && text.is_ascii() => out.extend_from_slice(text),
            Self::Legacy(legacy) => legacy.append(text, out),
            Self::Utf16(encoding) => {
                out.extend_from_slice(encoding.decode_without_bom_handling(text).0.as_bytes())
            }
            Self::Wide(width) => text.chunks(width).for_each(|code| {
                push(code.iter().fold(0, |number, byte| number << 8 | u32::from(*byte)), out)
            }),
        }
    }

    pub fn decode(self, text: &[u8]) -> String {
        let mut decoded = Vec::new();
        self.append(text, &mut decoded);
        String::from_utf8_lossy(&decoded).into_owned()
    }
}

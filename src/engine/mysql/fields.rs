//! Reads the numbers and strings of packets and log events. Input that ends too soon is an error.

use anyhow::{Context, Result};

pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    #[inline]
    pub fn bytes(&mut self, length: usize) -> Result<&'a [u8]> {
        self.0.split_off(..length).context("a record of the server's ends too soon")
    }

    /// Little-endian, of at most eight bytes.
    #[inline]
    pub fn number(&mut self, length: usize) -> Result<u64> {
        Ok(self.bytes(length)?.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    #[inline]
    pub fn big_endian(&mut self, length: usize) -> Result<u64> {
        Ok(self.bytes(length)?.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    #[inline]
    pub fn byte(&mut self) -> Result<u8> {
        Ok(self.bytes(1)?[0])
    }

    /// Bytes after their number, which takes `length` bytes.
    #[inline]
    pub fn counted(&mut self, length: usize) -> Result<&'a [u8]> {
        let count = self.number(length)?;
        self.bytes(count as usize)
    }

    /// The protocol's "length-encoded integer".
    #[inline]
    pub fn packed(&mut self) -> Result<u64> {
        match self.byte()? {
            0xfc => self.number(2),
            0xfd => self.number(3),
            0xfe => self.number(8),
            small => Ok(small.into()),
        }
    }

    #[inline]
    pub fn packed_bytes(&mut self) -> Result<&'a [u8]> {
        let count = self.packed()?;
        self.bytes(count as usize)
    }

    /// A value of a result's row.
    #[inline]
    pub fn nullable(&mut self) -> Result<Option<&'a [u8]>> {
        if self.0.first() == Some(&0xfb) { self.byte().map(|_| None) } else { self.packed_bytes().map(Some) }
    }

    /// Up to a NUL, or to the end.
    pub fn terminated(&mut self) -> &'a [u8] {
        let length = self.0.iter().position(|byte| *byte == 0).unwrap_or(self.0.len());
        let text = &self.0[..length];
        self.0 = self.0.get(length + 1..).unwrap_or_default();
        text
    }
}

#[inline]
pub fn is_set(bits: &[u8], place: usize) -> bool {
    bits.get(place / 8).is_some_and(|byte| byte >> (place % 8) & 1 == 1)
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

//! Column values, packed one after another in the order of the table's definition.

use super::varint;

const NULL: u64 = 0;
const ABSENT: u64 = 1;
const LENGTH_BIAS: u64 = 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Value<'a> {
    Null,
    /// Not logged, or a large value that an update left alone. Never to be stored as NULL.
    Absent,
    /// The exact value, in the form that the column's [`Kind`](super::Kind) names.
    Bytes(&'a [u8]),
}

impl<'a> Value<'a> {
    /// Adds this value to a row that is being built in `row`.
    #[inline(always)]
    pub fn append_to(self, row: &mut Vec<u8>) {
        match self {
            Value::Null => varint::put(row, NULL),
            Value::Absent => varint::put(row, ABSENT),
            Value::Bytes(bytes) => Self::append_parts(&[], bytes, row),
        }
    }

    /// Adds the value that is `head` followed by `tail`.
    #[inline(always)]
    pub fn append_parts(head: &[u8], tail: &[u8], row: &mut Vec<u8>) {
        varint::put(row, (head.len() + tail.len()) as u64 + LENGTH_BIAS);
        row.extend_from_slice(head);
        row.extend_from_slice(tail);
    }

    #[inline]
    pub fn is_present(self) -> bool {
        !matches!(self, Value::Absent)
    }

    #[inline]
    pub fn bytes(self) -> Option<&'a [u8]> {
        match self {
            Value::Bytes(bytes) => Some(bytes),
            _ => None,
        }
    }

    /// This value, or `other` where this one is absent.
    #[inline]
    pub fn or(self, other: Self) -> Self {
        if self.is_present() { self } else { other }
    }
}

/// Packed values. Columns past the last packed one are absent, so the empty row has no values.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct Row<'a>(&'a [u8]);

impl<'a> Row<'a> {
    #[inline]
    pub fn new(packed: &'a [u8]) -> Self {
        Self(packed)
    }

    #[inline]
    pub fn as_bytes(self) -> &'a [u8] {
        self.0
    }

    /// The values of the first `columns` columns.
    #[inline]
    pub fn values(self, columns: usize) -> Values<'a> {
        Values { rest: self.0, remaining: columns }
    }

    /// The values of both rows, column by column.
    #[inline]
    pub(crate) fn beside<'b>(self, other: Row<'b>, columns: usize) -> Pairs<'a, 'b> {
        Pairs(self.values(columns), other.values(columns))
    }

    /// Whether `other` has every value that is present in this row, byte for byte.
    pub fn is_within(self, other: Row<'_>, columns: usize) -> bool {
        self == other || self.beside(other, columns).all(|(value, theirs)| value.or(theirs) == theirs)
    }

    /// Whether the same columns are absent in both.
    pub fn has_columns_of(self, other: Row<'_>, columns: usize) -> bool {
        self.0.is_empty() && other.0.is_empty()
            || self.beside(other, columns).all(|(ours, theirs)| ours.is_present() == theirs.is_present())
    }

    /// This row with only the values that are wanted, by their places.
    pub(crate) fn only(self, columns: usize, is_wanted: impl Fn(usize) -> bool) -> Vec<u8> {
        let mut row = Vec::new();
        for (place, value) in self.values(columns).enumerate() {
            if is_wanted(place) { value } else { Value::Absent }.append_to(&mut row);
        }
        row
    }

    /// Appends to `out` this row with its absent values taken from `base`.
    pub fn overlay(self, base: Row<'_>, columns: usize, out: &mut Vec<u8>) {
        for (top, bottom) in self.beside(base, columns) {
            top.or(bottom).append_to(out);
        }
    }
}

#[derive(Debug, Clone)]
pub struct Values<'a> {
    rest: &'a [u8],
    remaining: usize,
}

impl<'a> Iterator for Values<'a> {
    type Item = Value<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Value<'a>> {
        self.remaining = self.remaining.checked_sub(1)?;
        Some(match varint::take(&mut self.rest) {
            Some(NULL) => Value::Null,
            Some(ABSENT) | None => Value::Absent,
            Some(header) => {
                let length = (header - LENGTH_BIAS) as usize;
                self.rest.split_off(..length).map_or(Value::Absent, Value::Bytes)
            }
        })
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.remaining, Some(self.remaining))
    }
}

/// As `zip`, whose steps the compiler leaves as calls; those took a twentieth of all our time.
pub(crate) struct Pairs<'a, 'b>(Values<'a>, Values<'b>);

impl<'a, 'b> Iterator for Pairs<'a, 'b> {
    type Item = (Value<'a>, Value<'b>);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        Some((self.0.next()?, self.1.next()?))
    }
}

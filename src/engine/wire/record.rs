//! The rows of queries about catalogs and settings.

use std::str::FromStr;

use anyhow::{Context, Result};

/// One row of a result, as text.
#[derive(Debug)]
pub struct Record(pub Vec<Option<String>>);

impl Record {
    pub fn optional(&self, column: usize) -> Option<&str> {
        self.0.get(column)?.as_deref()
    }

    /// NULL reads as empty.
    pub fn text(&self, column: usize) -> &str {
        self.optional(column).unwrap_or_default()
    }

    pub fn is(&self, column: usize) -> bool {
        matches!(self.text(column), "t" | "1")
    }

    pub fn number<T: FromStr>(&self, column: usize) -> Result<T> {
        self.text(column)
            .parse()
            .ok()
            .with_context(|| format!("the server sent {:?} for a number", self.text(column)))
    }
}

//! Views, routines, triggers and the like, of which only the text matters.

use serde::{Deserialize, Serialize};

use super::tokens::Cursor;
use crate::lcr::TableName;

pub const KEYWORDS: &str = "VIEW FUNCTION PROCEDURE TRIGGER EVENT SEQUENCE PACKAGE";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Program {
    /// Its name before the statement at hand; `None` if that creates it.
    #[serde(skip)]
    pub origin: Option<TableName>,
    /// What stands before its keyword, but for the definer.
    pub head: String,
    pub definer: Option<String>,
    /// What follows its name.
    pub text: String,
    /// The `sql_mode` under which that is to be read.
    pub mode: String,
}

impl Program {
    /// Reads what stands between CREATE and the keyword.
    pub fn read_head(cursor: &mut Cursor<'_>) -> Self {
        let (mut program, mut head) = (Self::default(), Vec::new());
        while cursor.sees("DEFINER ALGORITHM SQL AGGREGATE") {
            if cursor.eat("DEFINER =") {
                program.definer = Some(cursor.phrase(&format!("SQL AGGREGATE {KEYWORDS}")).spelled());
            } else {
                let length = if cursor.sees("AGGREGATE") { 1 } else { 3 };
                head.push(
                    Cursor(cursor.0.split_off(..length.min(cursor.0.len())).unwrap_or_default()).spelled(),
                );
            }
        }
        Self { head: head.join(" "), ..program }
    }
}

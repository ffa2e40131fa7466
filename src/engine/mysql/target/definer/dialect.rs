//! What MySQL and MariaDB, or two versions of one, spell differently.

use anyhow::Result;

use super::super::super::literal;
use super::super::super::schema::{Coding, Column, Quoting, Sort, tokens};
use super::MyDefiner;
use crate::engine::Fault;

impl MyDefiner<'_> {
    fn knows(&mut self, probe: &str) -> Result<bool> {
        if let Some(is_known) = self.known.get(probe) {
            return Ok(*is_known);
        }
        let is_known = Fault::refusal(self.connection()?.run_single(probe))?.is_none();
        Ok(*self.known.entry(probe.into()).or_insert(is_known))
    }

    /// With the nearest collation that the server has. The last resort tells all values apart.
    pub(super) fn adapt_coding(&mut self, coding: &mut Coding) -> Result<()> {
        let (Some(charset), Some(wanted)) = (coding.charset().map(str::to_owned), coding.collation.clone())
        else {
            return Ok(());
        };
        let respelled = [
            wanted.clone(),
            wanted.replace("utf8mb3_", "utf8_"),
            wanted.replace("_0900_bin", "_nopad_bin"),
            wanted.replace("_nopad_bin", "_0900_bin"),
            wanted.replace("_0900_", "_uca1400_nopad_"),
            wanted.replace("_uca1400_nopad_", "_0900_").replace("_uca1400_", "_0900_"),
        ];
        let last = ["nopad_bin", "0900_bin", "bin"].map(|end| format!("{charset}_{end}"));
        for name in respelled.into_iter().chain(last) {
            if self.knows(&format!(
                "SELECT CONVERT('' USING {}) COLLATE {}",
                literal(&charset),
                literal(&name)
            ))? {
                self.note(
                    (name != wanted)
                        .then(|| format!("The target has no collation {wanted}, so {name} takes its place.")),
                );
                coding.collation = Some(name);
                break;
            }
        }
        Ok(())
    }

    pub(super) fn adapt(&mut self, column: &mut Column) -> Result<()> {
        self.adapt_coding(&mut column.coding)?;
        let text_length =
            [("uuid", 36), ("inet6", 45), ("inet4", 15)].into_iter().find(|(base, _)| *base == column.base);
        if let Some((base, length)) = text_length
            && !self.knows(&format!("SELECT CAST(NULL AS {base})"))?
        {
            self.note(Some(format!("The target has no type {base}, so varchar({length}) takes its place.")));
            (column.base, column.arguments) = ("varchar".into(), vec![length.to_string()]);
        }
        let alien: &[&str] = if self.is_mariadb {
            &["SRID", "COLUMN_FORMAT", "STORAGE", "NOT SECONDARY"]
        } else {
            &["COMPRESSED", "REF_SYSTEM_ID"]
        };
        for other in column
            .others
            .extract_if(.., |other| alien.iter().any(|word| other.to_uppercase().starts_with(word)))
        {
            self.note(Some(format!("The target has no {other}, so that is left out of columns.")));
        }
        if self.is_mariadb {
            column.not_null &= column.generated.is_none();
        } else if let Some(default) = column.default.as_mut().filter(|default| !default.starts_with('(')) {
            let words = tokens(default, Quoting::default());
            let is_clock = words
                .first()
                .is_some_and(|word| word.is_any("CURRENT_TIMESTAMP NOW LOCALTIME LOCALTIMESTAMP"));
            let is_computed = words.iter().any(|word| word.is("(") || word.sort == Sort::Name);
            let is_long = ["text", "blob", "json"].iter().any(|end| column.base.ends_with(end));
            if is_long || is_computed && !(is_clock && matches!(&*column.base, "timestamp" | "datetime")) {
                *default = format!("({default})");
            }
        }
        Ok(())
    }

    /// Those of the modes that the server has.
    pub(super) fn adapt_mode(&mut self, mode: &str) -> Result<String> {
        let mut kept = Vec::new();
        for name in mode.split(',') {
            let probe = format!("SET sql_mode = {}, sql_mode = {}", literal(name), super::EXACT_MODE);
            kept.extend(self.knows(&probe)?.then_some(name));
        }
        Ok(kept.join(","))
    }
}

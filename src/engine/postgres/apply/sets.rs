//! Sends a step of many rows: inserts through COPY, and the rest as arrays.
//!
//! It goes in parts, so that the server works on one while the next is built. A part is binary if all its values can be.

use anyhow::{Context, Result};
use bytes::BufMut;
use postgres_protocol::message::frontend;

use super::super::binary::Form;
use super::super::copy;
use super::super::describe::PgTable;
use super::super::statements::Verb;
use super::{Applier, Expected, Statement};
use crate::engine::target::Shape;
use crate::engine::{Images, Step};

const PART_BYTES: usize = 256 << 10;
/// The signature, no flags, and no extension.
const COPY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";

/// Those of the elements of a statement's arrays.
pub fn forms(table: &PgTable, shape: &Shape, is_binary: bool) -> Vec<Form> {
    let columns = shape.key.iter().chain(&shape.compared).chain(&shape.written);
    columns.map(|column| table.columns[*column].binary.filter(|_| is_binary).unwrap_or(Form::Text)).collect()
}

fn arrays(table: &PgTable, shape: &Shape, rows: &[Images<'_>], is_binary: bool) -> Option<Vec<Vec<u8>>> {
    let forms = forms(table, shape, is_binary);
    let begin = |form: &Form| {
        let mut array = Vec::with_capacity(rows.len() * 16);
        // One dimension, may hold NULL, of this type, this long, counted from 1.
        [1, 1, form.oids()[0], rows.len() as u32, 1].into_iter().for_each(|field| array.put_u32(field));
        array
    };
    let mut arrays = Vec::from_iter(forms.iter().map(begin));
    let places = shape.places(table.columns.len());
    for row in rows {
        for ((old, new), [for_old, for_new]) in row.old.beside(row.new, places.len()).zip(&places) {
            if let Some(place) = *for_old {
                forms[place].put(old.bytes(), &mut arrays[place])?;
            }
            if let Some(place) = *for_new {
                forms[place].put(new.bytes(), &mut arrays[place])?;
            }
        }
    }
    Some(arrays)
}

fn binary_copy(table: &PgTable, shape: &Shape, rows: &[Images<'_>]) -> Option<Vec<u8>> {
    let mut data = Vec::with_capacity(PART_BYTES * 2);
    data.put_slice(COPY_HEADER);
    for row in rows {
        data.put_i16(shape.written.len() as i16);
        for (value, column) in row.new.values(table.columns.len()).zip(&table.columns) {
            if value.is_present() {
                column.binary?.put(value.bytes(), &mut data)?;
            }
        }
    }
    data.put_i16(-1);
    Some(data)
}

fn text_copy(table: &PgTable, rows: &[Images<'_>]) -> Vec<u8> {
    let mut data = Vec::new();
    rows.iter().for_each(|row| copy::write_line(row.new, table.columns.len(), &mut data));
    data
}

impl Applier {
    /// Each row must touch `each` rows of the table.
    pub(super) fn queue_set(
        &mut self,
        step: &Step<'_>,
        shape: &Shape,
        verb: Verb,
        each: usize,
    ) -> Result<()> {
        let (handle, mut rest) = (step.table.handle, step.rows);
        let statement = |is_binary| Statement::Built {
            handle,
            verb,
            is_set: verb != Verb::Copy,
            is_binary,
            shape: shape.clone(),
        };
        while !rest.is_empty() {
            let mut bytes = 0;
            let fills = |row: &Images<'_>| {
                bytes += row.old.as_bytes().len() + row.new.as_bytes().len();
                bytes >= PART_BYTES
            };
            let (table, rows) = (
                &self.tables[handle],
                &rest[..rest.iter().position(fills).map_or(rest.len(), |last| last + 1)],
            );
            rest = &rest[rows.len()..];
            if verb == Verb::Copy {
                let binary = binary_copy(table, shape, rows);
                let (is_binary, data) = (binary.is_some(), binary.unwrap_or_else(|| text_copy(table, rows)));
                let name = self.prepare(statement(is_binary))?;
                self.connection.queue_execute(&name, [].into_iter())?;
                frontend::CopyData::new(&data[..])?.write(&mut self.connection.output);
                frontend::copy_done(&mut self.connection.output);
            } else {
                let built = |is_binary| Some((is_binary, arrays(table, shape, rows, is_binary)?));
                let (is_binary, arrays) =
                    built(true).or_else(|| built(false)).context("a value is too large for PostgreSQL")?;
                let name = self.prepare(statement(is_binary))?;
                self.connection.queue_execute_binary(&name, arrays.iter().map(Vec::as_slice))?;
            }
            self.expected.push_back(Expected::Rows(rows.len() * each));
            self.flush_if_full()?;
        }
        Ok(())
    }
}

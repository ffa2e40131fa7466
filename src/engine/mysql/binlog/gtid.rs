//! Sets of global transaction ids, in both servers' dialects.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result, ensure};
use bytes::BufMut;

use super::super::fields::{Fields, text};

/// A server's UUID, and a tag that may be empty.
type Origin = ([u8; 16], String);

#[derive(Debug, Clone, PartialEq)]
pub enum Gtid {
    Mysql(Origin, u64),
    Mariadb { domain: u32, server: u32, number: u64 },
}

/// An integer whose first byte says in its low bits how many more there are.
fn variable(fields: &mut Fields<'_>) -> Result<u64> {
    match fields.0.first().map_or(0, |first| first.trailing_ones() as usize) {
        8 => fields.bytes(1).and_then(|_| fields.number(8)),
        more => Ok(fields.number(more + 1)? >> (more + 1)),
    }
}

fn tag(fields: &mut Fields<'_>) -> Result<String> {
    let length = variable(fields)?;
    fields.bytes(length as usize).map(text)
}

impl Gtid {
    pub fn of_event(body: &[u8]) -> Result<Self> {
        let mut fields = Fields(body);
        let (_flags, uuid) = (fields.byte()?, fields.bytes(16)?.try_into()?);
        Ok(Self::Mysql((uuid, String::new()), fields.number(8)?))
    }

    /// After a header of three numbers, each field follows its own.
    pub fn of_tagged_event(body: &[u8]) -> Result<Self> {
        let (fields, mut uuid) = (&mut Fields(body), [0; 16]);
        let expect = |fields: &mut Fields<'_>, due: u64| {
            ensure!(variable(fields)? == due, "a tagged GTID is in an unknown format");
            Ok(())
        };
        (0..3).try_for_each(|_| variable(fields).map(drop))?;
        expect(fields, 0).and_then(|()| variable(fields)).and_then(|_| expect(fields, 1))?;
        uuid.iter_mut().try_for_each(|byte| variable(fields).map(|value| *byte = value as u8))?;
        let number = expect(fields, 2).and_then(|()| variable(fields))? >> 1;
        expect(fields, 3)?;
        Ok(Self::Mysql((uuid, tag(fields)?), number))
    }
}

/// Only one of the two parts is ever used.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Gtids {
    /// First and last numbers, in order and with gaps between them.
    intervals: BTreeMap<Origin, Vec<(u64, u64)>>,
    /// For each of MariaDB's domains, the server and number of its last transaction.
    domains: BTreeMap<u32, (u32, u64)>,
}

impl Gtids {
    pub fn parse(set: &str) -> Result<Self> {
        let mut gtids = Self::default();
        let read = |item: &str| {
            let Some((uuid, rest)) = item.split_once(':') else {
                let mut numbers = item.split('-').map(|number| number.parse::<u64>().ok());
                gtids.domains.insert(numbers.next()?? as u32, (numbers.next()?? as u32, numbers.next()??));
                return Some(());
            };
            let mut origin = (hex::decode(uuid.replace('-', "")).ok()?.try_into().ok()?, String::new());
            for piece in rest.split(':') {
                let (first, last) = piece.split_once('-').unwrap_or((piece, piece));
                match first.parse() {
                    Ok(first) => gtids.add_interval(&origin, first, last.parse().ok()?),
                    Err(_) => origin.1 = piece.to_owned(),
                }
            }
            Some(())
        };
        let mut items = set.split(',').map(str::trim).filter(|item| !item.is_empty());
        items.try_for_each(read).with_context(|| format!("{set:?} is not a set of GTIDs"))?;
        Ok(gtids)
    }

    pub fn is_empty(&self) -> bool {
        self.intervals.is_empty() && self.domains.is_empty()
    }

    pub fn add(&mut self, gtid: &Gtid) {
        match gtid {
            Gtid::Mysql(origin, number) => self.add_interval(origin, *number, *number),
            Gtid::Mariadb { domain, server, number } => {
                self.domains.insert(*domain, (*server, *number));
            }
        }
    }

    fn add_interval(&mut self, origin: &Origin, first: u64, last: u64) {
        let intervals = self.intervals.entry(origin.clone()).or_default();
        let from = intervals.partition_point(|(_, end)| end.saturating_add(1) < first);
        let to = intervals.partition_point(|(start, _)| *start <= last.saturating_add(1)).max(from);
        let joined =
            intervals.drain(from..to).fold((first, last), |all, one| (all.0.min(one.0), all.1.max(one.1)));
        intervals.insert(from, joined);
    }

    pub fn contains(&self, other: &Self) -> bool {
        let has = |origin, (first, last): &(u64, u64)| {
            self.intervals.get(origin).into_iter().flatten().any(|(start, end)| start <= first && last <= end)
        };
        other
            .intervals
            .iter()
            .all(|(origin, intervals)| intervals.iter().all(|interval| has(origin, interval)))
            && other
                .domains
                .iter()
                .all(|(domain, (_, number))| self.domains.get(domain).is_some_and(|(_, own)| own >= number))
    }

    /// Adds a set in MySQL's binary form.
    pub fn add_encoded(&mut self, encoded: &[u8]) -> Result<()> {
        let fields = &mut Fields(encoded);
        let head = fields.number(8)?;
        let has_tags = head >> 56 == 1;
        for _ in 0..if has_tags { head << 8 >> 16 } else { head } {
            let origin = (fields.bytes(16)?.try_into()?, if has_tags { tag(fields)? } else { String::new() });
            for _ in 0..fields.number(8)? {
                self.add_interval(&origin, fields.number(8)?, fields.number(8)?.saturating_sub(1));
            }
        }
        Ok(())
    }

    /// Servers before 8.3 know only the form without tags.
    pub fn encoded(&self) -> Vec<u8> {
        let (has_tags, count) =
            (self.intervals.keys().any(|(_, tag)| !tag.is_empty()), self.intervals.len() as u64);
        let mut encoded = Vec::new();
        encoded.put_u64_le(if has_tags { 1 << 56 | count << 8 | 1 } else { count });
        for ((uuid, tag), intervals) in &self.intervals {
            encoded.put_slice(uuid);
            encoded.extend(has_tags.then_some((tag.len() as u8) << 1).into_iter().chain(tag.bytes()));
            encoded.put_u64_le(intervals.len() as u64);
            encoded.extend(
                intervals
                    .iter()
                    .flat_map(|(first, last)| [*first, last.saturating_add(1)])
                    .flat_map(u64::to_le_bytes),
            );
        }
        encoded
    }
}

impl fmt::Display for Gtids {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut separator = "";
        for (domain, (server, number)) in &self.domains {
            write!(f, "{}{domain}-{server}-{number}", std::mem::replace(&mut separator, ","))?;
        }
        for ((uuid, tag), intervals) in &self.intervals {
            let uuid = u128::from_be_bytes(*uuid);
            let [first, second, third] = [80, 64, 48].map(|shift| (uuid >> shift) as u16);
            let (comma, colon) =
                (std::mem::replace(&mut separator, ","), if tag.is_empty() { "" } else { ":" });
            write!(
                f,
                "{comma}{:08x}-{first:04x}-{second:04x}-{third:04x}-{:012x}{colon}{tag}",
                uuid >> 96,
                uuid << 80 >> 80
            )?;
            for (first, last) in intervals {
                if first == last { write!(f, ":{first}") } else { write!(f, ":{first}-{last}") }?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_keeps_its_holes_and_tags_in_both_forms() {
        const UUID: &str = "3e11fa47-71ca-11e1-9e33-c80aa9429562";
        let mut set = Gtids::parse(&format!("{UUID}:7-9:1-3:fix:1,\n{UUID}:5")).unwrap();
        assert_eq!(set.to_string(), format!("{UUID}:1-3:5:7-9,{UUID}:fix:1"));
        let (before, mut decoded) = (set.clone(), Gtids::default());
        set.add(&Gtid::Mysql(set.intervals.keys().next().unwrap().clone(), 4));
        assert_eq!(set.to_string(), format!("{UUID}:1-5:7-9,{UUID}:fix:1"));
        assert!(set.contains(&before) && !before.contains(&set));
        decoded.add_encoded(&set.encoded()).unwrap();
        assert_eq!(decoded, set);
    }
}

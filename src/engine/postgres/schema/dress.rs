//! What an object has beside its definition: owner, settings, grants and comment.

use anyhow::Result;

use super::PgDefiner;
use super::statements::{alter, alter_column, alter_parent, identity, parent};
use crate::engine::{literal, quote};
use crate::lcr::schema::{Class, Grant, Object};

/// What follows ON in GRANT, or `None` if the object has no privileges.
fn grantable(object: &Object) -> Option<String> {
    let keyword = match object.class {
        Class::Column => return Some(format!("TABLE {}", parent(object))),
        Class::Table | Class::View | Class::MaterializedView => "TABLE",
        Class::Schema | Class::Type | Class::Function | Class::Sequence | Class::Identity | Class::Other => {
            &object.keyword
        }
        _ => return None,
    };
    Some(format!("{keyword} {}", identity(object)))
}

/// The privileges that a new object has by itself.
fn innate_grants(object: &Object) -> Vec<Grant> {
    let privilege = match object.class {
        Class::Function => "EXECUTE",
        Class::Type => "USAGE",
        _ => return Vec::new(),
    };
    vec![Grant { role: None, privilege: privilege.into(), is_grantable: false }]
}

impl PgDefiner<'_> {
    pub(super) fn known_roles(&mut self, roles: &[String]) -> Result<Vec<String>> {
        let mut known = Vec::new();
        for role in roles {
            match self.connection.query("SELECT FROM pg_roles WHERE rolname = $1", &[role])?.is_empty() {
                true => self.notices.push(format!(
                    "Ownership, grants and policies for the role {role} are left out: the target has no such role."
                )),
                false => known.push(role.clone()),
            }
        }
        Ok(known)
    }

    /// Gives an object that was made by other means its owner, grants and comment.
    pub fn adorn(&mut self, object: &Object) -> Result<()> {
        self.give_to_owner(object).and_then(|()| self.dress(None, object))
    }

    /// A role that we cannot make the owner gets every privilege instead.
    pub(super) fn give_to_owner(&mut self, object: &Object) -> Result<()> {
        let Some(owner) = &object.owner else { return Ok(()) };
        if !self.known_roles(std::slice::from_ref(owner))?.is_empty() {
            // To give it to a role whose privileges we lack would be to lock ourselves out.
            let refusal = match self.connection.query_one("SELECT pg_has_role($1, 'USAGE')", &[owner])?.is(0)
            {
                true => self
                    .attempt(&format!("{} OWNER TO {}", alter(object), quote(owner)))?
                    .map(|error| error.to_string()),
                false => Some(format!("{} is not a member of that role", self.greeting.user)),
            };
            let Some(refusal) = refusal else { return Ok(()) };
            self.notices.push(format!("{owner} is given all privileges instead of ownership: {refusal}."));
            grantable(object)
                .map(|on| self.attempt(&format!("GRANT ALL ON {on} TO {}", quote(owner))))
                .transpose()?;
        }
        let sql = "SELECT FROM pg_proc WHERE oid = to_regprocedure($1) AND prosecdef";
        if object.class == Class::Function && !self.connection.query(sql, &[&identity(object)])?.is_empty() {
            self.notices.push(format!(
                "SECURITY DEFINER is left out of {object}, which would run as another role than {owner}."
            ));
            self.run(&format!("{} SECURITY INVOKER", alter(object)))?;
        }
        Ok(())
    }

    pub(super) fn dress(&mut self, before: Option<&Object>, after: &Object) -> Result<()> {
        if after.class == Class::ForeignKey && self.forget_postponed(after)? {
            return self.postpone(after);
        }
        let head = match (after.class, &after.parent) {
            // Each partition or child has its own.
            (Class::Column, _) => alter_column(after).replacen("ALTER TABLE ", "ALTER TABLE ONLY ", 1),
            (_, Some(_)) => alter_parent(after),
            (_, None) => alter(after),
        };
        let was = |aspect: &String| before.and_then(|before| before.settings.get(aspect));
        // A change of type takes a column's default with it.
        let is_retyped =
            after.class == Class::Column && before.is_some_and(|before| before.version != after.version);
        // So does becoming an identity column.
        let is_identity = after.column.as_ref().is_some_and(|facts| facts.is_counter)
            && !after.settings.contains_key("counter");
        let undone = before.iter().flat_map(|before| &before.settings).filter(|(aspect, _)| {
            !(after.settings.contains_key(*aspect) || is_identity && *aspect == "default")
        });
        let set = after
            .settings
            .iter()
            .filter(|(aspect, clauses)| was(aspect) != Some(clauses) || is_retyped && *aspect != "counter");
        let clauses = undone.map(|(_, [_, undo])| undo).chain(set.map(|(_, [set, _])| set));
        for clause in clauses.filter(|clause| !clause.is_empty()) {
            // The source has run it, and its effects are in the trail.
            let tame = [("ENABLE ALWAYS ", "ENABLE "), ("ENABLE REPLICA ", "DISABLE ")];
            let tamed =
                tame.iter().find_map(|(wild, tame)| Some(format!("{tame}{}", clause.strip_prefix(wild)?)));
            self.notices.extend(tamed.as_ref().map(|_| {
                format!(
                    "{after} is kept from firing for replicated rows. After a cutover, run: {head} {clause};"
                )
            }));
            self.run(&format!("{head} {}", tamed.as_ref().unwrap_or(clause)))?;
        }
        self.grant(&before.map_or_else(|| innate_grants(after), |before| before.grants.clone()), after)?;
        if before.and_then(|before| before.comment.as_ref()) != after.comment.as_ref() {
            let comment = after.comment.as_deref().map_or("NULL".into(), literal);
            let refusal =
                self.attempt(&format!("COMMENT ON {} {} IS {comment}", after.keyword, identity(after)))?;
            // These two come with comments of their own, which only their owner may repeat.
            let refusal = refusal.filter(|_| !matches!(after.class, Class::Schema | Class::Extension));
            self.notices.extend(refusal.map(|error| format!("The comment on {after} is left out: {error}.")));
        }
        Ok(())
    }

    fn grant(&mut self, had: &[Grant], object: &Object) -> Result<()> {
        let Some(on) = grantable(object) else { return Ok(()) };
        let column =
            if object.class == Class::Column { format!(" ({})", quote(&object.name)) } else { String::new() };
        let revoked = had.iter().filter(|grant| {
            !object.grants.contains(grant) && (grant.role.is_none() || grant.role != object.owner)
        });
        let granted = object.grants.iter().filter(|grant| !had.contains(grant));
        for (grant, is_granted) in
            revoked.map(|grant| (grant, false)).chain(granted.map(|grant| (grant, true)))
        {
            let role = match &grant.role {
                Some(role) if self.known_roles(std::slice::from_ref(role))?.is_empty() => continue,
                Some(role) => quote(role),
                None => "PUBLIC".into(),
            };
            let privilege = format!("{}{column} ON {on}", grant.privilege);
            let sql = match (is_granted, grant.is_grantable) {
                (true, true) => format!("GRANT {privilege} TO {role} WITH GRANT OPTION"),
                (true, false) => format!("GRANT {privilege} TO {role}"),
                (false, _) => format!("REVOKE {privilege} FROM {role} CASCADE"),
            };
            let refusal = self.attempt(&sql)?;
            self.notices.extend(refusal.map(|error| format!("{sql} is left out: {error}.")));
        }
        Ok(())
    }
}

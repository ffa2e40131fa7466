//! Logging in, TLS, and what is said about settings and privileges.

use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use crate::support::Engine::{Postgres, Sqlite};
use crate::support::*;

const PASSWORD: &str = "p@ss w0rd/'é";
const ENCODED_PASSWORD: &str = "p%40ss%20w0rd%2F%27%C3%A9";

/// A server on which `app` needs `method`, over connections of type `kind`.
fn guarded(kind: &str, method: &str) -> Db {
    let db = Db::new(Postgres);
    let encryption = if method == "md5" { "md5" } else { "scram-sha-256" };
    db.run(&format!("SET password_encryption = '{encryption}'; CREATE ROLE app SUPERUSER LOGIN PASSWORD $${PASSWORD}$$; CREATE TABLE t (id int PRIMARY KEY, v text)"));
    db.server().write("data/pg_hba.conf", &format!("host all postgres 127.0.0.1/32 trust\nlocal all app trust\n{kind} all app 127.0.0.1/32 {method}\n"));
    db.server().restart("fast");
    db
}

/// As PEM: a certificate for `localhost`, its key, and the authority behind it.
pub fn certificate(is_self_signed: bool) -> (String, String, String) {
    let named = |names: Vec<String>, common_name: &str, is_authority| {
        let mut parameters = rcgen::CertificateParams::new(names).unwrap();
        parameters.distinguished_name.push(rcgen::DnType::CommonName, common_name);
        parameters.is_ca = if is_authority {
            rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained)
        } else {
            rcgen::IsCa::NoCa
        };
        parameters
    };
    let (key, authority_key) = (rcgen::KeyPair::generate().unwrap(), rcgen::KeyPair::generate().unwrap());
    let authority = named(vec![], "test authority", true);
    let (certificate, root) = match is_self_signed {
        true => {
            let pem = named(vec![], "localhost", true).self_signed(&key).unwrap().pem();
            (pem.clone(), pem)
        }
        false => {
            let signed = named(vec!["localhost".into()], "server", false)
                .signed_by(&key, &rcgen::Issuer::from_params(&authority, &authority_key));
            (signed.unwrap().pem(), authority.self_signed(&authority_key).unwrap().pem())
        }
    };
    (certificate, key.serialize_pem(), root)
}

/// Turns TLS on, and returns the authority.
fn secure(server: &Arc<Server>, is_self_signed: bool) -> String {
    let (certificate, key, root) = certificate(is_self_signed);
    server.write("data/server.crt", &certificate);
    server.write("data/server.key", &key);
    Db::Postgres(server.clone(), "postgres".into()).run("ALTER SYSTEM SET ssl = on");
    server.restart("fast");
    root
}

/// Runs every statement that an error message gives.
pub fn follow_advice(db: &Db, said: &str) {
    let statements: Vec<&str> = ["ALTER ", "GRANT ", "SET GLOBAL ", "SET PERSIST "]
        .iter()
        .flat_map(|verb| said.match_indices(verb))
        .filter_map(|(at, _)| said[at..].split_inclusive(';').next())
        .collect();
    assert!(!statements.is_empty(), "no advice in: {said}");
    db.run_each(&statements);
}

with_server! {
    fn passwords_work_from_every_place_and_are_never_repeated() {
        let (source, target) = (guarded("host", "scram-sha-256"), Db::new(Sqlite));
        target.run("CREATE TABLE t (id int PRIMARY KEY, v text)");
        let port = source.server().port;
        let mut home = Home::new();
        let quoted = PASSWORD.replace('\'', "''");
        assert_has(&home.fails(&format!("DBLOGIN SOURCEDB postgres://app:wr0ng@127.0.0.1:{port}/shop")), &["password authentication failed"]);
        assert_has(&home.fails(&format!("DBLOGIN SOURCEDB shop@127.0.0.1:{port} USERID app")), &["wants a password"]);
        home.ok(&format!("DBLOGIN SOURCEDB postgresql://app@/shop?host={}&port={port}", source.server().path("").display()));
        home.ok(&format!("ALTER CREDENTIALSTORE ADD USER app@shop@127.0.0.1:{port} PASSWORD '{quoted}' ALIAS src\nDBLOGIN USERIDALIAS SRC"));
        home.write("redotrail.toml", format!("connection = 'postgres://127.0.0.1:{port}/shop'"));
        home.ok(&format!("DBLOGIN USERID app, PASSWORD '{quoted}'"));
        std::fs::remove_file(home.root.join("redotrail.toml")).unwrap();
        home.write(".pgpass", format!("other:*:*:*:no\n127.0.0.1:*:shop:app:{PASSWORD}\n"));
        std::fs::set_permissions(home.root.join(".pgpass"), PermissionsExt::from_mode(0o600)).unwrap();
        home.environment = vec![("PGHOST", "127.0.0.1".into()), ("PGPORT", port.to_string()), ("PGDATABASE", "shop".into())];
        home.ok("DBLOGIN USERID app");
        std::fs::remove_file(home.root.join(".pgpass")).unwrap();

        let pipeline = Pipeline::add(home, source, target, &Plan::default());
        let mut said = String::new();
        let url = format!("SOURCEDB {}", pipeline.source.url());
        let logins = [url.replace("postgres@", &format!("app:{ENCODED_PASSWORD}@")), format!("USERID app, PASSWORD '{quoted}'"), "USERIDALIAS src".into()];
        for (id, login) in logins.iter().enumerate() {
            pipeline.edit("ext1", if id == 0 { &url } else { &logins[id - 1] }, login);
            said += &pipeline.ok("STOP ext1\nSTART ER *\nVIEW REPORT ext1\nVIEW PARAMS ext1\nINFO ext1, DETAIL\nINFO CREDENTIALSTORE\nVIEW GGSEVT");
            said += &pipeline.read(&format!("/proc/{}/cmdline", pipeline.pid("ext1").unwrap()));
            pipeline.apply(&[&format!("INSERT INTO t VALUES ({id})")]);
        }
        assert!(!(said + &pipeline.read("dirchk/groups.toml")).contains("w0rd"));
        assert_eq!(pipeline.target.table("t").len(), 3);
    }

    fn older_password_methods_work() {
        for method in ["md5", "password"] {
            let db = guarded("host", method);
            Home::new().ok(&format!("DBLOGIN SOURCEDB {}", db.server().url(&format!("app:{ENCODED_PASSWORD}"), "shop")));
        }
    }

    fn each_sslmode_means_what_it_does_to_libpq() {
        let (db, home) = (guarded("hostssl", "scram-sha-256"), Home::new());
        let login = |host: &str, options: &str| home.run(&[&format!("DBLOGIN SOURCEDB postgres://app:{ENCODED_PASSWORD}@{host}:{}/shop?{options}", db.server().port)], "");
        assert_has(&login("localhost", "sslmode=require").text, &["does not offer TLS"]);
        home.write("other.crt", secure(db.server(), false));
        for is_self_signed in [false, true] {
            home.write("root.crt", secure(db.server(), is_self_signed));
            for (host, options, status) in [
                ("localhost", "sslmode=disable", 1),
                ("localhost", "sslmode=allow", 0),
                ("localhost", "", 0),
                ("localhost", "sslmode=require", 0),
                ("localhost", "sslmode=require&sslrootcert=other.crt", 1),
                ("localhost", "sslmode=verify-ca", 1),
                ("localhost", "sslmode=verify-ca&sslrootcert=other.crt", 1),
                ("127.0.0.1", "sslmode=verify-ca&sslrootcert=root.crt", 0),
                ("127.0.0.1", "sslmode=verify-full&sslrootcert=root.crt", 1),
                ("localhost", "sslmode=verify-full&sslrootcert=root.crt", 0),
                ("localhost", "sslrootcert=system", 1),
                ("localhost", "sslmode=sometimes", 1),
            ] {
                let output = login(host, options);
                assert_eq!(output.status, status, "{host} {options} {is_self_signed}: {}", output.text);
            }
        }
    }

    fn certificates_made_as_postgres_s_manual_says_work_for_server_and_client() {
        let (db, home) = (guarded("hostssl", "reject"), Home::new());
        // OpenSSL before 3.2 signs these as version 1.
        home.ok("SHELL for ca in root other; do openssl req -new -x509 -nodes -subj /CN=root -keyout $ca.key -out $ca.crt; done 2>/dev/null
            SHELL for cn in localhost app; do openssl req -new -nodes -subj /CN=$cn -keyout $cn.key | openssl x509 -req -CA root.crt -CAkey root.key -CAcreateserial -out $cn.crt; done 2>/dev/null");
        let server = db.server();
        for (name, file) in [("server.crt", "localhost.crt"), ("server.key", "localhost.key"), ("root.crt", "root.crt")] {
            server.write(&format!("data/{name}"), &home.read(file));
        }
        server.write("data/pg_hba.conf", "hostssl all app 127.0.0.1/32 cert\n");
        server.write("data/postgresql.auto.conf", "ssl = on\nssl_ca_file = 'root.crt'\n");
        server.restart("fast");
        let login = |host, root| format!("DBLOGIN SOURCEDB postgres://app@{host}:{}/shop?sslmode=verify-full&sslrootcert={root}.crt&sslcert=app.crt&sslkey=app.key", server.port);
        home.ok(&login("localhost", "root"));
        assert_has(&home.fails(&login("localhost", "other")), &["TLS failed"]);
        assert_has(&home.fails(&login("127.0.0.1", "root")), &["TLS failed"]);
    }

    fn capture_and_apply_run_over_tls() {
        let (source, target) = Db::pair(Postgres, Postgres);
        [&source, &target].iter().for_each(|db| db.run("CREATE TABLE t (id int, v text)"));
        secure(source.server(), false);
        let pipeline = Pipeline::start(source, target, &Plan::default());
        pipeline.apply(&["INSERT INTO t SELECT i, repeat(md5(i::text), i % 50) FROM generate_series(1, 30000) i", "DELETE FROM t WHERE id < 50"]);
        pipeline.assert_equal(&["t"]);
        assert_eq!(pipeline.source.value("SELECT bool_and(ssl), count(*) > 2 FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name ~ 'redotrail'"), "t|t");
    }

    fn following_the_advice_leads_from_no_privileges_to_replication() {
        let server = Server::start("wal_level = replica");
        let (source, target) = (Db::on(&server, "shop"), Db::on(&server, "copy"));
        source.run("CREATE ROLE app LOGIN; CREATE ROLE owner; CREATE ROLE applier LOGIN; CREATE TABLE t (id int PRIMARY KEY); ALTER TABLE t OWNER TO owner");
        target.run("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE later (a int); GRANT ALL ON later TO applier; CREATE TABLE child (id int REFERENCES t ON DELETE CASCADE)");
        let home = Home::new();
        home.write("dirprm/ext1.prm", format!("EXTRACT ext1\nSOURCEDB {}\nEXTTRAIL aa\nTABLE public.*;", server.url("app", "shop")));
        home.write("dirprm/rep1.prm", format!("REPLICAT rep1\nTARGETDB {}\nMAP public.*, TARGET public.*;", server.url("applier", "copy")));

        let said = home.fails("ADD EXTRACT ext1, TRANLOG, BEGIN NOW");
        assert_has(&said, &["ALTER SYSTEM SET wal_level = logical;", "ALTER ROLE \"app\" REPLICATION;", "GRANT CREATE ON DATABASE \"shop\" TO \"app\";"]);
        follow_advice(&source, &said);
        server.restart("fast");
        follow_advice(&source, &home.fails("ADD EXTRACT ext1, TRANLOG, BEGIN NOW"));
        home.ok("ADD EXTRACT ext1, TRANLOG, BEGIN NOW\nADD EXTTRAIL aa, EXTRACT ext1\nADD REPLICAT rep1, EXTTRAIL aa\nSTART MANAGER\nSTART ext1");

        source.run("INSERT INTO t VALUES (1)");
        for expected in ["GRANT CREATE ON DATABASE \"copy\"", "GRANT SELECT, INSERT", "session_replication_role"] {
            home.run(&["START rep1"], "");
            let said = home.abend_of("rep1");
            assert_has(&said, &[expected]);
            follow_advice(&target, &said);
        }
        // With no event trigger, the extract has to find this one and copy what it already holds.
        source.run_each(&["CREATE TABLE later (a int); ALTER TABLE later OWNER TO owner; INSERT INTO later VALUES (1), (2)", "DELETE FROM later WHERE a = 1"]);
        home.ok("START rep1");
        eventually("the new table is found", || target.table("later") == ["2"]);
        source.run("UPDATE later SET a = 3");
        home.ok("WAIT rep1, TIMEOUT 100");
        assert_eq!([target.table("t"), target.table("later")].concat(), ["1", "3"]);
    }
}

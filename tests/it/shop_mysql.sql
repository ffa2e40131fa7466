SET sql_mode = 'STRICT_ALL_TABLES';
CREATE TABLE users (
    id int unsigned AUTO_INCREMENT PRIMARY KEY,
    email varchar(100) NOT NULL UNIQUE COMMENT 'it''s theirs',
    shout varchar(100) AS (upper(email)) VIRTUAL,
    is_active bool NOT NULL DEFAULT TRUE,
    prefs json,
    token char(36) DEFAULT (uuid()),
    seen timestamp(3) NULL DEFAULT CURRENT_TIMESTAMP(3) ON UPDATE CURRENT_TIMESTAMP(3),
    KEY by_start (email(10), seen DESC)
) COMMENT 'people';
CREATE TABLE orders (
    id bigint AUTO_INCREMENT PRIMARY KEY,
    user int unsigned NOT NULL,
    state enum('new', 'paid') NOT NULL DEFAULT 'new',
    flags set('gift', 'rush') DEFAULT '',
    total decimal(10, 2) NOT NULL,
    CONSTRAINT positive CHECK (total > 0),
    KEY by_user (user),
    CONSTRAINT of_user FOREIGN KEY (user) REFERENCES users (id)
);
CREATE TABLE items (
    `order` bigint NOT NULL,
    place smallint NOT NULL,
    amount int NOT NULL DEFAULT 1,
    twice int AS (amount * 2) STORED,
    PRIMARY KEY (`order`, place),
    FOREIGN KEY (`order`) REFERENCES orders (id) ON DELETE CASCADE
);
CREATE TABLE notes (body text, tag varbinary(8), FULLTEXT (body)) CHARSET latin1;
CREATE TABLE events (k int PRIMARY KEY) PARTITION BY RANGE (k) (PARTITION p1 VALUES LESS THAN (10), PARTITION p2 VALUES LESS THAN (20));
CREATE FUNCTION doubled(n int) RETURNS int DETERMINISTIC RETURN 2 * n;
CREATE PROCEDURE forget(who int) BEGIN DELETE FROM orders WHERE user = who; DELETE FROM users WHERE id = who; END;
CREATE VIEW buyers AS SELECT DISTINCT users.id FROM users JOIN orders ON user = users.id;
CREATE TRIGGER noted AFTER INSERT ON orders FOR EACH ROW BEGIN INSERT INTO notes VALUES (CONCAT('order é', NEW.id), NULL); END;
INSERT INTO users (email, prefs) VALUES ('a@example.com', '{"n": 1}'), ('b@example.com', NULL), ('c@example.com', NULL);
DELETE FROM users WHERE id = 3;
INSERT INTO orders (user, flags, total) VALUES (1, 'rush,gift', 9.95), (2, '', 20);
INSERT INTO items (`order`, place) VALUES (1, 1), (1, 2), (2, 1);
INSERT INTO events VALUES (1), (15);

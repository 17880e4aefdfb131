-- @sql connection=shop write=true
-- @name filled
DROP TABLE IF EXISTS stock;
CREATE TABLE stock (product TEXT PRIMARY KEY, shelved INTEGER NOT NULL);
INSERT INTO stock VALUES ('tea', 20), ('coffee', 4), ('cocoa', 5), ('honey', 9);

-- name: insert_login_session
INSERT INTO tp.login_sessions (key, expires_ms) VALUES (:key, :expires_ms);

-- name: find_login_session
SELECT 1 FROM tp.login_sessions WHERE key = :key AND expires_ms > :now_ms;

-- name: delete_login_session
DELETE FROM tp.login_sessions WHERE key = :key;

-- name: delete_expired_login_sessions
DELETE FROM tp.login_sessions WHERE expires_ms <= :now_ms;

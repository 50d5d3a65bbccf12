#!/bin/sh
# Starts one of the two Redis servers in the role that it last had. Compose uses this file too.
# The arguments are the server's command. OWN_ADDRESS and FIRST_PRIMARY are each NAME:PORT.
set -eu
umask 077

# Sentinel has a server record its role in this file, along with all of its settings.
# Only the role is kept, so that a new password or limit takes effect.
if [ -f role.conf ]; then
  sed -n '/^replicaof /p' role.conf
elif [ "$OWN_ADDRESS" != "$FIRST_PRIMARY" ]; then
  echo "replicaof ${FIRST_PRIMARY%:*} ${FIRST_PRIMARY#*:}"
fi > role.conf.new
sync role.conf.new
mv role.conf.new role.conf

# A deposed primary that starts again has no replica, so it takes no write until it is demoted.
server=$1
shift
exec "$server" "$PWD/role.conf" "$@" \
  --port "${OWN_ADDRESS#*:}" \
  --replica-announce-ip "${OWN_ADDRESS%:*}" \
  --masterauth "$REDISCLI_AUTH" \
  --repl-diskless-sync-delay 0 \
  --min-replicas-to-write 1 \
  --min-replicas-max-lag 3

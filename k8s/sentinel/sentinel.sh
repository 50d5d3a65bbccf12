#!/bin/sh
# Starts a Sentinel with what it last knew of the servers. Compose uses this file too.
# OWN_ADDRESS and FIRST_PRIMARY are each NAME:PORT. REDISCLI_AUTH is the Sentinels' own password.
set -eu
umask 077

# Sentinel keeps its state in this file. The settings are written anew, so that they can change.
{
  if [ -f sentinel.conf ]; then
    grep -E '^sentinel (monitor|myid|known-[a-z]+|[a-z]+-epoch) ' sentinel.conf
  else
    echo "sentinel monitor celeriac ${FIRST_PRIMARY%:*} ${FIRST_PRIMARY#*:} 2"
  fi
  # echo, since a here-document would need a writable /tmp.
  echo "port ${OWN_ADDRESS#*:}
requirepass $REDISCLI_AUTH
sentinel resolve-hostnames yes
sentinel announce-hostnames yes
sentinel announce-ip ${OWN_ADDRESS%:*}
sentinel auth-pass celeriac $REDIS_PASSWORD
sentinel down-after-milliseconds celeriac 5000
sentinel failover-timeout celeriac 10000"
} > sentinel.conf.new
sync sentinel.conf.new
mv sentinel.conf.new sentinel.conf

exec redis-server "$PWD/sentinel.conf" --sentinel "$@"
